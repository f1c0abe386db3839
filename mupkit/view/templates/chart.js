// A chart: its panels, its filters, and the line that says which curve is chosen.

const HELP = "Point at a curve or tap it to see its name. Or tab to a panel, and use the arrow keys.";
const MOST_LEGEND_ENTRIES = 24;
const MOST_VALUES = 12;

/** A test of names: the text may come anywhere in one, and * stands for anything. */
function nameFilter(text) {
  const parts = text.trim().toLowerCase().split("*");
  return (name) => {
    let from = 0;
    return parts.every((part) => {
      const at = name.toLowerCase().indexOf(part, from);
      from = at + part.length;
      return at >= 0;
    });
  };
}

function searchBox(what) {
  const label = `Filter ${what} by name`;
  return element("input", { type: "search", placeholder: label, "aria-label": label });
}

function checkbox(parent, ...label) {
  const input = element("input", { type: "checkbox" });
  parent.append(element("label", {}, input, ...label));
  return input;
}

class Chart {
  constructor(root) {
    this.root = root;
    this.data = JSON.parse(root.querySelector("script").textContent);
    const rows = this.data.rows.map((row) => row.map((panel) => new Plot(panel, this.data)));
    this.plots = rows.flat();
    this.readout = element("p", { class: "readout", "aria-live": "polite" }, HELP);
    this.rows = rows.map((row) => element("div", { class: "panels" }, ...row.map((p) => p.figure)));
    root.append(this.makeFilters(), this.makeLegend(), ...this.rows, this.readout);
    root.addEventListener("input", () => this.draw());
    this.plots.forEach((plot) => this.listen(plot));
    this.draw();
    new ResizeObserver(() => this.width === root.clientWidth || this.draw()).observe(root);
  }

  makeFilters() {
    this.search = searchBox("curves");
    const filters = element("div", { class: "filters" }, this.search);
    if (this.data.series.some((series) => series.fault)) {
      this.faultOnly = checkbox(filters, "At fault only");
    }
    this.facets = new Map();
    for (const facet of new Set(this.plots.flatMap((plot) => Object.keys(plot.panel.facets)))) {
      const choices = new Set(this.plots.map((plot) => plot.panel.facets[facet]).filter(Boolean));
      if (choices.size < 2) continue;
      const options = [...choices].map((choice) => element("option", { value: choice }, choice));
      const all = element("option", { value: "" }, "all");
      const select = element("select", { "aria-label": facet }, all, ...options);
      filters.append(element("label", {}, facet, select));
      this.facets.set(facet, select);
    }
    this.count = element("span", { class: "hint count" });
    filters.append(this.count);
    return filters;
  }

  makeLegend() {
    const legend = element("div", { class: "legend" });
    this.kinds = new Map();
    for (const series of this.data.series) {
      const kind = series.kind ?? series.name;
      if (this.kinds.has(kind) || this.kinds.size >= MOST_LEGEND_ENTRIES) continue;
      const swatch = element("i");
      swatch.style.background = series.colour;
      this.kinds.set(kind, checkbox(legend, swatch, kind));
      this.kinds.get(kind).checked = true;
    }
    return legend;
  }

  draw() {
    const matches = nameFilter(this.search.value);
    const wanted = this.data.series.map(
      (series) =>
        matches(series.name) &&
        (series.fault || !this.faultOnly?.checked) &&
        this.kinds.get(series.kind ?? series.name)?.checked !== false,
    );
    for (const { panel, figure } of this.plots) {
      const facets = [...this.facets];
      figure.hidden = facets.some(([name, { value }]) => value && value !== panel.facets[name]);
    }
    const shown = this.plots.filter((plot) => !plot.figure.hidden);
    const curves = shown.map((plot) => plot.panel.curves.filter((curve) => wanted[curve.series]));
    // At least a decade, so that a flat curve looks flat.
    const values = curves.flat().flatMap((curve) => curve.y);
    const limits = fitLimits(values, this.plots[0].panel.y_scale, 1.1);
    const count = new Set(curves.flat().map((curve) => curve.series)).size;
    this.count.textContent = `${count} of ${wanted.length} curves`;
    // Measuring lays the page out, so all are measured before any is drawn.
    this.width = this.root.clientWidth;
    const widths = shown.map((plot) => plot.svg.clientWidth);
    shown.forEach((plot, index) => plot.draw(curves[index], limits, widths[index]));
    this.choose(null, null);
  }

  listen(plot) {
    plot.svg.addEventListener("pointermove", (event) => {
      if (event.pointerType === "mouse" && !this.isPinned) this.choose(plot, plot.nearest(event));
    });
    plot.svg.addEventListener("pointerleave", () => this.isPinned || this.choose(null, null));
    plot.svg.addEventListener("click", (event) => this.choose(plot, plot.nearest(event), true));
    plot.svg.addEventListener("keydown", (event) => {
      const move = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[event.key];
      if (event.key === "Escape") this.choose(null, null);
      if (!move || !plot.curves.length) return;
      event.preventDefault();
      const bySeries = new Map(plot.curves.map((curve) => [curve.series, curve]));
      const curves = [...bySeries.values()].sort((a, b) => a.series - b.series);
      const at = curves.findIndex((curve) => curve.series === this.curve?.series);
      const next = at < 0 ? Math.min(move, 0) : (at + move) % curves.length;
      this.choose(plot, curves.at(next), true);
    });
  }

  /** A pinned curve stays chosen when the pointer moves on. */
  choose(plot, curve, pin = false) {
    this.isPinned = pin && Boolean(curve);
    if (curve === this.curve) return;
    this.curve = curve;
    this.root.classList.toggle("choosing", Boolean(curve));
    this.plots.forEach((each) => each.highlight(curve?.series));
    this.readout.replaceChildren(...(curve ? this.describe(plot, curve) : [HELP]));
  }

  describe(plot, curve) {
    const { panel } = plot;
    const series = this.data.series[curve.series];
    const facts = [series.kind, panel.title, curve.note];
    if ("slope" in curve) facts.push(`slope ${curve.slope > 0 ? "+" : ""}${curve.slope.toFixed(2)}`);
    if (curve.evidence) facts.push("shows the fault");
    const labels = new Map(panel.x_scale.ticks ?? []);
    const stride = Math.ceil(curve.y.length / MOST_VALUES);
    const values = plot.xOf(curve).flatMap((x, i) => {
      const [y, isBroken] = [curve.y[i], curve.broken?.includes(i)];
      if (i % stride || (y === null && !isBroken)) return [];
      const text = y === null ? "not finite" : formatNumber(y) + (isBroken ? " (not finite in some runs)" : "");
      return [`${labels.get(x) ?? formatNumber(x)}: ${text}`];
    });
    return [
      element("code", {}, series.name),
      element("span", {}, facts.filter(Boolean).join(" \u00b7 ")),
      element("span", {}, `By ${panel.x_scale.label}: ${values.join(" \u00b7 ")}`),
    ];
  }
}

for (const root of document.querySelectorAll(".chart")) new Chart(root);

// Ties a chart's controls and its readout to its panels, which Bokeh draws.

function setUpChart(root) {
  const { series, panels } = JSON.parse(root.querySelector("script").textContent);
  const figures = [...root.querySelectorAll("figure")];
  const readout = root.querySelector(".readout");
  const help = [...readout.childNodes];
  let wanted = series.map(() => true);
  let selected = null;

  function update(panel) {
    for (const renderer of panel.plot?.renderers ?? []) {
      const source = renderer.data_source;
      const rows = source.get_array("series");
      renderer.view.filter.booleans = rows.map((number) => wanted[number]);
      source.selected.indices = rows.flatMap((number, row) => (number === selected ? [row] : []));
      renderer.muted = selected !== null && !rows.includes(selected);
    }
  }

  function select(number, panel) {
    selected = number;
    panels.forEach(update);
    root.classList.toggle("selecting", number !== null);
    if (number === null) return readout.replaceChildren(...help);
    const [facts, values] = panel.readouts[number] ?? ["not in this panel", ""];
    const lines = [series[number].names[0], `${panel.title} · ${facts}`, `By ${panel.along}: ${values}`];
    readout.replaceChildren(
      ...lines.map((textContent) => Object.assign(document.createElement("span"), { textContent })),
    );
  }

  function filter() {
    const matches = nameFilter(root.querySelector("[type=search]").value);
    const faultOnly = root.querySelector("[name=fault]")?.checked;
    const unticked = [...root.querySelectorAll(".legend input:not(:checked)")].map((box) => box.value);
    wanted = series.map(
      (each) => each.names.some(matches) && (each.atFault || !faultOnly) && !unticked.includes(each.legend),
    );
    root.querySelector(".count").textContent = wanted.filter(Boolean).length;
    const choices = [...root.querySelectorAll("select")].filter((choice) => choice.value);
    panels.forEach((panel, index) => {
      figures[index].hidden = choices.some(({ name, value }) => panel.facets[name] !== value);
    });
    const shown = panels.filter((_, index) => !figures[index].hidden);
    const panel = shown.find((each) => selected in each.readouts) ?? shown[0];
    select(panel && wanted[selected] ? selected : null, panel);
  }

  function step(panel, move) {
    const numbers = Object.keys(panel.readouts).map(Number).filter((number) => wanted[number]);
    const at = numbers.indexOf(selected);
    select(numbers.at(at < 0 ? Math.min(move, 0) : (at + move) % numbers.length) ?? null, panel);
  }

  function selectTapped(panel) {
    const source = panel.plot.renderers.find((each) => each.name === "target").data_source;
    select(source.get_array("series")[source.selected.indices.at(-1)] ?? null, panel);
  }

  async function embed(panel, figure) {
    const [view] = (await Bokeh.embed.embed_item(panel.item, figure.lastElementChild)).roots;
    view.canvas_view.events_el.tabIndex = -1; // the figure is the one stop
    panel.plot = view.model;
    panel.plot.on_event("selectiongeometry", ({ geometry }) => {
      if (geometry.type === "point") selectTapped(panel);
    });
    update(panel);
    figure.classList.add("drawn");
  }

  root.addEventListener("input", filter);
  panels.forEach((panel, index) => {
    const figure = figures[index];
    figure.addEventListener("focus", () => select(selected, panel));
    figure.addEventListener("keydown", (event) => {
      const move = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[event.key];
      if (event.key === "Escape") select(null, panel);
      if (!move) return;
      event.preventDefault();
      step(panel, move);
    });
  });
  filter();
  return panels.map((panel, index) => () => embed(panel, figures[index]));
}

// One panel at a time, so that the first are in view while a long page still draws.
(async () => {
  for (const draw of [...document.querySelectorAll(".chart")].flatMap(setUpChart)) await draw();
})();

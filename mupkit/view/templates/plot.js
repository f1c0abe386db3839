"use strict";
// Draws one panel of a chart as SVG. Users' text only ever goes into text nodes and attributes.

const MARGIN = { left: 48, right: 8, top: 6, bottom: 36 };
const HEIGHT = 280;

function element(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "g", "path", "rect", "text"].includes(tag);
  const node = isSvg
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function formatNumber(value) {
  if (Number.isInteger(value) && Math.abs(value) < 1e7) return String(value);
  const rounded = Number(value.toPrecision(4));
  return Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e5
    ? rounded.toExponential()
    : String(rounded);
}

function isDrawable(value, scale) {
  return value !== null && (value > 0 || !scale.log);
}

/** Limits with a margin. `decades` is the least span of a logarithmic scale. */
function fitLimits(values, scale, decades = 0) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (isDrawable(value, scale)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  if (low > high) [low, high] = [1, 1];
  if (!scale.log) {
    const margin = 0.05 * (high - low) || 0.5;
    return [low - margin, high + margin];
  }
  const span = Math.log10(high) - Math.log10(low);
  const margin = 10 ** (Math.max(0.06 * span, (decades - span) / 2) || 0.3);
  return [Math.max(low / margin, Number.MIN_VALUE), Math.min(high * margin, Number.MAX_VALUE)];
}

function ticksWithin([low, high], scale) {
  if (scale.ticks) return scale.ticks;
  const ticks = [];
  if (scale.log) {
    const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
    const multiples = Math.log10(high / low) < 2.5 ? [1, 2, 5] : [1];
    for (let power = first; power <= last; power += Math.ceil((last - first) / 8) || 1) {
      ticks.push(...multiples.map((multiple) => Number(`${multiple}e${power}`)));
    }
  } else {
    const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
    const step = unit * [1, 2, 5, 10].find((multiple) => (high - low) / (unit * multiple) < 7);
    for (let index = 0; index < 8; index++) ticks.push((Math.ceil(low / step) + index) * step);
  }
  return ticks.filter((tick) => low <= tick && tick <= high).map((t) => [t, formatNumber(t)]);
}

function toPixels(limits, scale, from, to) {
  const transform = scale.log ? Math.log : Number;
  const [low, high] = limits.map(transform);
  return (value) => from + ((transform(value) - low) / (high - low)) * (to - from);
}

function distanceToSegment([x, y], [ax, ay], [bx, by]) {
  const [dx, dy] = [bx - ax, by - ay];
  const along = ((x - ax) * dx + (y - ay) * dy) / (dx * dx + dy * dy || 1);
  const part = Math.min(1, Math.max(0, along));
  return Math.hypot(x - ax - part * dx, y - ay - part * dy);
}

const coordinates = (point) => point.map((value) => value.toFixed(1)).join(" ");

class Plot {
  constructor(panel, chart) {
    this.panel = panel;
    this.chart = chart;
    this.curves = [];
    const label = `${panel.title}. The arrow keys go through the curves.`;
    this.svg = element("svg", { tabindex: 0, role: "application", "aria-label": label });
    this.figure = element("figure", {}, element("figcaption", {}, panel.title), this.svg);
  }

  xOf(curve) {
    return curve.x ?? this.panel.x;
  }

  /** Pixels, with null where the curve has a gap. */
  points(curve, values = curve.y) {
    const xs = this.xOf(curve);
    return values.map((y, i) =>
      isDrawable(y, this.panel.y_scale) ? [this.x(xs[i]), this.y(y)] : null,
    );
  }

  draw(curves, fittedLimits, svgWidth) {
    const { x_scale: xScale, y_scale: yScale } = this.panel;
    const [right, bottom] = [svgWidth - MARGIN.right, HEIGHT - MARGIN.bottom];
    const xLimits = xScale.limits ?? fitLimits(this.panel.x, xScale);
    const yLimits = yScale.limits ?? fittedLimits;
    this.x = toPixels(xLimits, xScale, MARGIN.left, right);
    this.y = toPixels(yLimits, yScale, bottom, MARGIN.top);
    // The curves that show a fault go on top, and are thinned only by their own number.
    const layers = [curves.filter((c) => !c.evidence), curves.filter((c) => c.evidence)];
    this.curves = layers.flat();

    const [x, y] = [MARGIN.left, MARGIN.top];
    const [width, height] = [Math.max(right - x, 1), bottom - y];
    // An inner svg clips what lies beyond the limits.
    const area = element("svg", { x, y, width, height, viewBox: [x, y, width, height].join(" ") });
    const all = element("g", { class: "curves" });
    for (const layer of layers) {
      const thickness = 1.5 * Math.min(1, (40 / layer.length) ** 0.35);
      const drawn = layer.map((curve) => this.drawCurve(curve, curves.length <= 40, thickness));
      all.append(element("g", { "stroke-width": thickness }, ...drawn));
    }
    this.chosen = element("g", { class: "chosen", "stroke-width": 3 });
    area.append(all, this.chosen);
    const frame = element("rect", { class: "frame", x, y, width, height });
    this.svg.replaceChildren(this.drawScales(xLimits, yLimits, right, bottom), area, frame);
  }

  drawScales(xLimits, yLimits, right, bottom) {
    const { x_scale: xScale, y_scale: yScale } = this.panel;
    const group = element("g", { "aria-hidden": true });
    let free = -Infinity;
    for (const [value, text] of ticksWithin(xLimits, xScale)) {
      const [x, half] = [this.x(value), 3.5 * text.length + 3];
      group.append(element("path", { class: "grid", d: `M${x} ${MARGIN.top}V${bottom}` }));
      if (x - half < free) continue; // it would overlap the label before it
      group.append(element("text", { x, y: bottom + 14 }, text));
      free = x + half;
    }
    for (const [value, text] of ticksWithin(yLimits, yScale)) {
      const y = this.y(value);
      group.append(element("path", { class: "grid", d: `M${MARGIN.left} ${y}H${right}` }));
      group.append(element("text", { class: "y", x: MARGIN.left - 4, y: y + 4 }, text));
    }
    group.append(element("text", { x: (MARGIN.left + right) / 2, y: HEIGHT - 6 }, xScale.label));
    const upright = `translate(9 ${bottom / 2}) rotate(-90)`;
    group.append(element("text", { transform: upright }, yScale.label));
    return group;
  }

  drawCurve(curve, withBand, thickness) {
    const series = this.chart.series[curve.series];
    const group = element("g", { color: series.colour, "data-name": series.name });
    const add = (kind, d, more = {}) => group.append(element("path", { class: kind, d, ...more }));
    const points = this.points(curve);
    if (withBand && curve.band) {
      const [low, high] = curve.band.map((values) => this.points(curve, values).filter(Boolean));
      if (curve.style === "dots") {
        add("line", low.map((p, i) => `M${coordinates(p)}L${coordinates(high[i])}`).join(""));
      } else if (low.length) {
        add("band", `M${[...low, ...high.reverse()].map(coordinates).join("L")}Z`);
      }
    }
    const line = points.map((p, i) => (p ? (points[i - 1] ? "L" : "M") + coordinates(p) : ""));
    if (curve.evidence) add("evidence", line.join(""), { "stroke-width": 4.5 * thickness });
    if (curve.style !== "dots") add("line", line.join(""));
    const dots = points.filter((p, i) => p && (this.chart.dots || !(points[i - 1] || points[i + 1])));
    if (dots.length && curve.style !== "line") {
      add("line", dots.map((p) => `M${coordinates(p)}h0`).join(""), { "stroke-width": 5 });
    }
    for (const [x, y] of this.crosses(curve)) add("cross", `M${x - 4} ${y - 4}l8 8m0 -8l-8 8`);
    if (curve.best) add("best", `M${this.x(curve.best[0])} ${this.y(curve.best[1]) - 6}l6 6l-6 6l-6 -6Z`);
    return group;
  }

  crosses(curve) {
    return (curve.broken ?? []).map((i) => [this.x(this.xOf(curve)[i]), MARGIN.top + 8]);
  }

  highlight(series) {
    const curves = this.curves.filter((curve) => curve.series === series);
    this.chosen?.replaceChildren(...curves.map((curve) => this.drawCurve(curve, true, 2)));
  }

  /** The curve nearest to a pointer, if any is within reach of a finger. */
  nearest(event) {
    const box = this.svg.getBoundingClientRect();
    const pointer = [event.clientX - box.left, event.clientY - box.top];
    let [best, least] = [null, 24];
    for (const curve of this.curves) {
      const points = [...this.points(curve), null, ...this.crosses(curve).flatMap((p) => [p, null])];
      points.forEach((point, i) => {
        if (!point) return;
        // Where curves coincide, one that shows a fault wins, and then the one on top.
        const distance =
          distanceToSegment(pointer, point, points[i + 1] ?? point) - (curve.evidence ? 1 : 0);
        if (distance <= least) [best, least] = [curve, distance];
      });
    }
    return best;
  }
}

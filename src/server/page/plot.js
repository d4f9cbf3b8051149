// A line of one figure over time, with its latest value.

import { byId, fromTemplate } from "./dom.js";

const SHOWN_MILLISECONDS = 120_000;

// The least of 1, 2, 5, 10, 20... that is as large.
function roundedUp(value) {
  const decade = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return decade * [1, 2, 5, 10].find((step) => step * decade >= value);
}

export class Plot {
  // Without a `ceiling`, the scale follows the values.
  constructor(id, name, format, ceiling = null) {
    Object.assign(this, { format, ceiling, points: [], node: fromTemplate("plot") });
    this.node.id = id;
    this.node.querySelector(".name").textContent = name;
    byId("plots").append(this.node);
  }

  add(now, value) {
    this.points = this.points.filter((point) => now - point.time <= SHOWN_MILLISECONDS);
    this.points.push({ time: now, value });
    const top = this.ceiling ?? roundedUp(Math.max(...this.points.map((point) => point.value)));
    const x = (point) => 1 - (now - point.time) / SHOWN_MILLISECONDS;
    const line = `M${this.points.map((point) => `${x(point)},${1 - point.value / top}`).join("L")}`;
    this.node.querySelector(".line").setAttribute("d", line);
    this.node.querySelector(".area").setAttribute("d", `${line}V1H${x(this.points[0])}Z`);
    this.node.querySelector(".now").textContent = this.format(value);
    this.node.querySelector(".top").textContent = this.format(top);
  }
}

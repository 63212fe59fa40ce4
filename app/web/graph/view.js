// The graph on the page: buttons over lines. It is one stop for the Tab key, and the arrow keys move inside it.

import { fill, h, svg } from "../common/dom.js";
import { boxOf, sizeOf, subjectsOf } from "./boxes.js";
import { flowOf, onlyRunning } from "./flow.js";
import { groupsOf, openAtFirst } from "./groups.js";
import { layOut } from "./layout.js";

export class GraphView {
  element = h("div.canvas", { role: "group", "aria-label": "Nodes", onkeydown: (event) => this.#move(event) });
  showsAll = false;
  #report;
  #onSelect;
  #flow;
  #root;
  #open;
  #zoom = 1;
  #selected = null;
  #buttons = new Map();
  #paths = new Map();

  constructor(report, onSelect) {
    this.#report = report;
    this.#onSelect = onSelect;
    this.#flow = flowOf(report.placement);
    this.showAll(false);
  }

  /** Sets whether to draw the folded nodes and the removed nodes that no data passes, and draws the graph anew. */
  showAll(showsAll) {
    this.showsAll = showsAll;
    const vertices = showsAll ? this.#flow : onlyRunning(this.#flow);
    this.#root = groupsOf(vertices);
    const isMixed = (group) => new Set(subjectsOf(group, "node").map((node) => node.device).filter(Boolean)).size > 1;
    this.#open = openAtFirst(this.#root, isMixed);
    this.#draw();
    this.#centre();
  }

  openAll(isOpen) {
    const groups = (item) => (item.children ? [item, ...item.children.flatMap(groups)] : []);
    this.#open = new Set(isOpen ? groups(this.#root) : [this.#root]);
    this.#draw();
    this.#centre();
  }

  zoomBy(factor) {
    const { scrollTop, clientHeight, firstChild } = this.element;
    const zoom = Math.min(Math.max(this.#zoom * factor, 0.2), 1.6);
    firstChild.style.zoom = zoom;
    this.element.scrollTop = ((scrollTop + clientHeight / 2) * zoom) / this.#zoom - clientHeight / 2;
    this.#zoom = zoom;
    this.#centre();
  }

  /** Opens the groups around a node or copy of the placement, and selects it. */
  reveal(subject) {
    const found = this.#flow.find((each) => each.subject === subject);
    if (!this.#root.vertices.includes(found)) this.showAll(true);
    for (let group = found.parent; group; group = group.parent) this.#open.add(group);
    this.#draw();
    this.#select(found);
    this.#buttons.get(found).scrollIntoView({ block: "center", inline: "center" });
    this.#focus(found);
  }

  #centre() {
    requestAnimationFrame(() => (this.element.scrollLeft = (this.element.scrollWidth - this.element.clientWidth) / 2));
  }

  #draw() {
    const layout = layOut(this.#root, this.#open, sizeOf);
    const [frames, lines] = [[], []];
    this.#buttons = new Map();
    const place = ({ boxes, lines: own }, left, top) => {
      for (const line of own) lines.push({ ...line, d: pathOf(line, left, top) });
      for (const { item, inner, x, y, width, height } of boxes) {
        const corner = { left: `${left + x - width / 2}px`, top: `${top + y}px` };
        const extent = { width: `${width}px`, height: `${height}px` };
        const button = boxOf(item, Boolean(inner), this.#report);
        Object.assign(button.style, corner, inner ? { maxWidth: extent.width } : extent);
        button.addEventListener("click", () => this.#press(item));
        this.#buttons.set(item, button);
        if (inner) {
          frames.push(h("div.frame", { style: { ...corner, ...extent } }));
          place(inner, left + x - width / 2, top + y);
        }
      }
    };
    place(layout, 0, 0);
    const signals = [...Map.groupBy(lines, (line) => line.signal)];
    this.#paths = new Map(signals.map(([from, own]) => [from, svg("path", { d: own.map(({ d }) => d).join("") })]));
    const { width, height } = layout;
    const edges = svg("svg", { width, height, "aria-hidden": "true" }, [...this.#paths.values()]);
    const style = { width: `${width}px`, height: `${height}px`, zoom: this.#zoom };
    fill(this.element, h("div.sheet", { style }, frames, edges, [...this.#buttons.values()]));
    this.#buttons.values().next().value?.setAttribute("tabindex", 0);
    this.#mark();
  }

  /** Selects an item, and opens or closes it if it is a group. The group stays where it was on the screen. */
  #press(item) {
    if (item.children) {
      const before = this.#buttons.get(item).getBoundingClientRect();
      if (!this.#open.delete(item)) this.#open.add(item);
      this.#draw();
      const after = this.#buttons.get(item).getBoundingClientRect();
      this.element.scrollBy(after.left - before.left, after.top - before.top);
    }
    this.#select(item);
    this.#focus(item);
  }

  #select(item) {
    this.#selected = item;
    this.#mark();
    this.#onSelect(item);
  }

  #mark() {
    for (const [item, button] of this.#buttons) button.ariaCurrent = item === this.#selected ? "true" : null;
    for (const [from, path] of this.#paths) path.classList.toggle("selected", from === this.#selected);
  }

  #focus(item) {
    for (const [each, button] of this.#buttons) button.tabIndex = each === item ? 0 : -1;
    this.#buttons.get(item).focus();
  }

  #move(event) {
    const items = [...this.#buttons.keys()];
    const position = [...this.#buttons.values()].indexOf(event.target);
    const item = items[position];
    if (!item || event.altKey || event.ctrlKey || event.metaKey) return;
    const go = (to) => this.#buttons.has(to) && this.#focus(to);
    const action = {
      ArrowDown: () => go(items[position + 1]),
      ArrowUp: () => go(items[position - 1]),
      Home: () => go(items[0]),
      End: () => go(items.at(-1)),
      ArrowRight: () => (this.#open.has(item) ? go(item.children[0]) : this.#press(item)),
      ArrowLeft: () => (this.#open.has(item) ? this.#press(item) : go(item.parent)),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}

/** Returns a line's SVG path: down to the floor of its layer, a curve to the next, and an arrowhead at a box. */
function pathOf({ points, reader }, left, top) {
  const [[x0, y0], [, y1], [x2, y2]] = points.map(([x, y]) => [Math.round(left + x), Math.round(top + y)]);
  const end = reader ? y2 - 5 : y2;
  const middle = (y1 + end) / 2;
  return `M${x0} ${y0}V${y1}C${x0} ${middle} ${x2} ${middle} ${x2} ${end}${reader ? "v4m-3 -4l3 4l3 -4" : ""}`;
}

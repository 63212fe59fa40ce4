// A place is a backend on a device. Each has a colour, which never appears without its name.

import { h } from "../common/dom.js";

const COLOURS = 7; // As many as report.css has, beside native's.

export class Places {
  #byName = new Map();

  /** Collects the places of a placement, including those that were asked for and got no node. */
  constructor({ regions, nodes }) {
    const declined = nodes.flatMap((node) => node.declined).map(({ by, device }) => ({ backend: by, device }));
    const names = new Set([...regions, ...declined].map(nameOf));
    const others = [...names].filter((name) => name !== "native");
    others.sort((a, b) => a.includes(":") - b.includes(":") || a.localeCompare(b));
    for (const name of names) {
      const colour = name === "native" ? 0 : 1 + (others.indexOf(name) % COLOURS);
      this.#byName.set(name, { name, style: { "--place": `var(--place-${colour})` } });
    }
  }

  get all() {
    return [...this.#byName.values()];
  }

  /** Returns the place of a node, region or kernel. A node that is not placed has none. */
  of(record) {
    return record.backend === null ? undefined : this.#byName.get(nameOf(record));
  }

  /** Groups the nodes by their place, as `{place, own}`, and puts the place with the most nodes first. */
  among(nodes) {
    const parts = [...Map.groupBy(nodes, (node) => this.of(node))].map(([place, own]) => ({ place, own }));
    return parts.filter(({ place }) => place).sort((a, b) => b.own.length - a.own.length);
  }
}

export function chip(place) {
  return h("span.chip", { style: place.style }, place.name);
}

function nameOf({ device, backend }) {
  return device === "cpu" ? backend : `${device}:${backend}`;
}

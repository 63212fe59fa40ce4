// How every screen shows that it is loading, that the service is in trouble, and that the trouble is over.
//
// A request that gets no proper answer reports here, and keeps trying. While any does, a banner gives the cause, and
// whatever claims to be happening now gives way to a text that makes no such claim. Both end with the last trouble.

import { fill, h } from "../common/dom.js";

const troubles = new Set();

export const banner = h("div.trouble", { role: "alert", "aria-label": "Connection", hidden: true });

/** What keeps one request from its answer. */
export class Trouble {
  show({ title, detail }) {
    Object.assign(this, { title, detail });
    troubles.add(this);
    draw();
  }

  end() {
    if (troubles.delete(this)) draw();
  }
}

/** An element that is drawn whenever it joins the page, since the trouble may have changed while it was away. */
class Live extends HTMLElement {
  connectedCallback() {
    fill(this, troubles.size > 0 ? this.otherwise : this.content);
  }
}
customElements.define("kiln-live", Live);

/** Shows `content`, which is true only while the service answers, and `otherwise` in its place during trouble. */
export function live(content, otherwise) {
  return Object.assign(h("kiln-live"), { content, otherwise });
}

export function loading(text = "Loading…") {
  return h("p.note", live(text, "Waiting…"));
}

function draw() {
  const [first] = troubles;
  banner.hidden = !first;
  for (const element of document.querySelectorAll("kiln-live")) element.connectedCallback();
  // A screen reader speaks each change of an alert, so the same trouble is not written again.
  const parts = first ? [h("b", first.title), " ", first.detail] : [];
  if (h("div", parts).textContent !== banner.textContent) fill(banner, parts);
}

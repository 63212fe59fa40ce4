// The graph with its tools, and the panel that tells of what is selected.

import { card, fill, h, linkButton } from "../common/dom.js";
import { counted } from "../common/format.js";
import { GraphView } from "../graph/view.js";
import { detailsOf, nodeList, overview } from "./details.js";

/** Gives the `element`, and functions to `reveal` a node or copy and to `showKernel`. */
export function explorer(report) {
  const panel = h("aside.details", { "aria-label": "Details", "aria-live": "polite" }, overview(report, reveal));
  const graph = new GraphView(report, (item) => show(detailsOf(item, report, reveal)));
  const everything = h("input", { type: "checkbox", onchange: () => graph.showAll(everything.checked) });
  const tool = (text, onclick, label) => h("button", { type: "button", onclick, "aria-label": label }, text);

  function show(content) {
    fill(panel, content, h("div.back", linkButton("← Overview and refusals", showOverview))).scrollTop = 0;
  }

  function showOverview() {
    search.value = "";
    fill(panel, overview(report, reveal)).scrollTop = 0;
  }

  function reveal(subject) {
    graph.reveal(subject);
    everything.checked = graph.showsAll;
  }

  function showKernel(kernel) {
    show(detailsOf({ kind: "kernel", subject: kernel }, report, reveal));
    panel.tabIndex = -1;
    panel.focus();
  }

  function matches(text) {
    const wanted = text.trim().toLowerCase();
    const names = (node) => [node.name, node.op, node.scope, report.places.of(node)?.name ?? "", ...node.outputs];
    return report.placement.nodes.filter((node) => names(node).some((name) => name.toLowerCase().includes(wanted)));
  }

  const search = h("input", {
    type: "search",
    placeholder: "Find node or backend",
    "aria-label": "Find a node",
    oninput() {
      if (!search.value) return showOverview();
      const found = matches(search.value);
      show([h("h3", counted(found.length, "match", "matches")), nodeList(found, reveal)]);
    },
    onkeydown(event) {
      if (event.key !== "Enter") return;
      event.preventDefault();
      panel.querySelector("button")?.focus();
    },
  });

  const element = card(
    "Graph",
    h(
      "div.tools",
      search,
      h("label", everything, "Folded nodes"),
      tool("Open all", () => graph.openAll(true)),
      tool("Close all", () => graph.openAll(false)),
      tool("−", () => graph.zoomBy(0.8), "Zoom out"),
      tool("+", () => graph.zoomBy(1.25), "Zoom in"),
    ),
    h("div.split", graph.element, panel),
  );
  element.classList.add("explorer");
  return { element, reveal, showKernel };
}

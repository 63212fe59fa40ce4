// The view of one compile. The service's page and the file of `kiln explain --html` both show it.

import { h } from "../common/dom.js";
import { copiesCard, kernelsCard } from "./costs.js";
import { explorer } from "./explorer.js";
import { Places } from "./places.js";
import { codeFinder } from "./sources.js";
import { placementCard, signatureCard, verificationCard } from "./summary.js";

/** `files` names the bundle's files, and `read` gives a promise of one's text. `measured` has seconds by kernel. */
export function reportView({ placement, verification, files, read, measured = null, isMeasuredOnCpu = false }) {
  const report = {
    placement,
    measured,
    isMeasuredOnCpu,
    places: new Places(placement),
    codeOf: codeFinder(files, read),
  };
  const { element, reveal, showKernel } = explorer(report);
  return [
    h("div.cards", verificationCard(verification), placementCard(report, verification), signatureCard(placement)),
    element,
    placement.kernels.length > 0 && kernelsCard(report, showKernel),
    placement.copies.length > 0 && copiesCard(report, reveal),
  ];
}

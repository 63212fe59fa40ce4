// The view of one compile. The service's page and the file of `kiln explain --html` both show it.

import { h } from "../common/dom.js";
import { copiesCard, kernelsCard } from "./costs.js";
import { explorer } from "./explorer.js";
import { accuracyCard, profileOf, speedCard } from "./measured.js";
import { Places } from "./places.js";
import { codeFinder } from "./sources.js";
import { placementCard, signatureCard, verificationCard } from "./summary.js";

/**
 * `files` names the bundle's files, and `read` gives a promise of one's text. The kernels' times are those of the
 * `profile`, or else those of the `benchmark`.
 */
export function reportView({ placement, verification, benchmark, accuracy, profile, files, read }) {
  const report = {
    placement,
    profile: profile ?? profileOf(benchmark, placement),
    places: new Places(placement),
    codeOf: codeFinder(files, read),
  };
  const { element, reveal, showKernel } = explorer(report);
  return [
    (benchmark || accuracy) && h("div.cards", benchmark && speedCard(benchmark), accuracy && accuracyCard(accuracy)),
    h("div.cards", verificationCard(verification), placementCard(report, verification), signatureCard(placement)),
    element,
    placement.kernels.length > 0 && kernelsCard(report, showKernel),
    placement.copies.length > 0 && copiesCard(report, reveal),
  ];
}

// Where the page starts. The address's fragment picks the screen:
//
//   #/  compiles     #/jobs  lists     #/jobs/ID  is one job     #/jobs/ID/edit  compiles it again
//   #/compare/ID,ID  puts jobs side by side

import { fill, h, linkButton } from "../common/dom.js";
import { account, showAccount } from "./account.js";
import { showComparison } from "./compare.js";
import { showCompile, showEdit } from "./compile.js";
import { showJob } from "./job.js";
import { showJobs } from "./jobs.js";
import { errorView, unlessRefused } from "./problem.js";
import { sweepScratchJobs } from "./scratch.js";
import { tokenEvents } from "./token.js";
import { banner, loading } from "./trouble.js";

const main = document.querySelector("main");
let [session, visit] = [null, null];

/** Each token begins a session. It stops all that the last one was loading, so two tenants' jobs never meet. */
function startSession() {
  session?.abort();
  session = new AbortController();
  unlessRefused(showAccount(session.signal));
  unlessRefused(sweepScratchJobs(session.signal));
  route();
}

async function route() {
  visit?.abort();
  visit = new AbortController();
  const { signal } = visit;
  const [, page = "", id, action] = location.hash.split("/");
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#/${page}` ? "page" : null;
  document.title = "Tensorkiln";
  fill(main, loading()).focus({ preventScroll: true });
  try {
    if (page === "compare") await showComparison(main, id ?? "", signal);
    else if (page !== "jobs") await showCompile(main, signal);
    else if (!id) await showJobs(main, signal);
    else await (action === "edit" ? showEdit : showJob)(main, id, signal);
  } catch (error) {
    if (!signal.aborted) fill(main, errorView(error), h("div", linkButton("Try again", route)));
  }
}

document.querySelector("header").append(account);
main.before(banner);
addEventListener("hashchange", route);
tokenEvents.addEventListener("entered", startSession);
startSession();

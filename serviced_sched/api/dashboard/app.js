// Signing in and out, and passing each new overview to the page that the address names.

import { serviceInAddress } from "./address.js";
import { forgetToken, hasToken, saveToken, takeTokenFromLink } from "./api.js";
import { Board } from "./board.js";
import { clusterOf } from "./cluster.js";
import { byId, fill, printable } from "./dom.js";
import { follow } from "./live.js";
import { withCodeSpans } from "./parts.js";
import { ServicePage } from "./service.js";
import { drawConnected, drawDisconnected } from "./summary.js";
import { startTheme } from "./theme.js";

const REFUSAL = "serviced-sched refusal";

function askForToken() {
  const refusal = sessionStorage.getItem(REFUSAL);
  sessionStorage.removeItem(REFUSAL);
  fill(byId("refusal"), refusal && withCodeSpans(`Not signed in: ${refusal}.`));
  byId("sign-in").hidden = false;
  byId("token").focus();
}

/** Reloads the page, which removes everything that the last token could see. */
function signOut(refusal) {
  forgetToken();
  if (refusal) sessionStorage.setItem(REFUSAL, refusal);
  location.reload();
}

function followAddress(board, service) {
  const show = () => {
    const key = serviceInAddress();
    for (const dialog of document.querySelectorAll("dialog[open]")) dialog.close();
    [byId("board").hidden, byId("service").hidden] = [Boolean(key), !key];
    document.title = key ? `${printable(key)} · serviced-sched` : "serviced-sched";
    service.open(key);
  };
  show();
  addEventListener("hashchange", () => {
    show();
    if (!service.key) return board.focusServices();
    scrollTo(0, 0);
    byId("service-title").focus();
  });
}

function showCluster() {
  let [cluster, currentAt] = [null, null];
  const [board, service] = [new Board(), new ServicePage()];
  followAddress(board, service);
  byId("sign-in").hidden = true;
  byId("sign-out").hidden = false;
  fill(byId("connection"), "Connecting");
  const stop = follow({
    onAnswer(identity, overview, lag) {
      currentAt = Date.now() / 1000 - lag;
      if (overview) {
        const limit = identity.apps.length ? ` of ${identity.apps.join(", ")}` : "";
        fill(byId("identity"), identity.name, (limit || identity.name !== identity.role) && ` (${identity.role}${limit})`);
        cluster = clusterOf(overview);
        for (const page of [board, service]) page.show(cluster, identity);
        document.querySelector("main").hidden = false;
      }
      drawConnected(cluster, lag);
    },
    onError(error) {
      if (error.status !== 401) return drawDisconnected(error, currentAt);
      stop();
      signOut(error.message);
    },
  });
}

takeTokenFromLink();
startTheme();
addEventListener("hashchange", () => takeTokenFromLink() && location.reload());
byId("sign-out").addEventListener("click", () => signOut());
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  saveToken(byId("token").value);
  byId("token").value = "";
  showCluster();
});
if (hasToken()) showCluster();
else askForToken();

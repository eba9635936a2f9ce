// Signing in and out, and feeding the board while signed in.

import { forgetToken, hasToken, keepToken, takeTokenFromLink } from "./api.js";
import { Board } from "./board.js";
import { clusterOf } from "./cluster.js";
import { byId, fill } from "./dom.js";
import { follow } from "./live.js";
import { sentence } from "./parts.js";
import { drawContact, drawTrouble } from "./summary.js";
import { startTheme } from "./theme.js";

const REFUSAL = "serviced-sched refusal";

function askForToken() {
  const refusal = sessionStorage.getItem(REFUSAL);
  sessionStorage.removeItem(REFUSAL);
  fill(byId("refusal"), refusal && sentence(`Not signed in: ${refusal}.`));
  byId("sign-in").hidden = false;
  byId("token").focus();
}

/** Loading the page anew leaves nothing of what the last token could see. */
function signOut(refusal) {
  forgetToken();
  if (refusal) sessionStorage.setItem(REFUSAL, refusal);
  location.reload();
}

function showCluster() {
  let [board, cluster, heardAt] = [null, null, null];
  byId("sign-in").hidden = true;
  byId("sign-out").hidden = false;
  fill(byId("connection"), "Connecting");
  const stop = follow({
    onAnswer(identity, overview, lag) {
      heardAt = Date.now() / 1000 - lag;
      if (overview) {
        const limit = identity.apps.length ? ` of ${identity.apps.join(", ")}` : "";
        fill(byId("identity"), identity.name, (limit || identity.name !== identity.role) && ` (${identity.role}${limit})`);
        cluster = clusterOf(overview);
        (board ??= new Board()).show(cluster, identity);
        document.querySelector("main").hidden = false;
      }
      drawContact(cluster, lag);
    },
    onTrouble(trouble) {
      if (trouble.status !== 401) return drawTrouble(trouble, heardAt);
      stop();
      signOut(trouble.message);
    },
  });
}

takeTokenFromLink();
startTheme();
addEventListener("hashchange", () => takeTokenFromLink() && location.reload());
byId("sign-out").addEventListener("click", () => signOut());
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(byId("token").value);
  byId("token").value = "";
  showCluster();
});
if (hasToken()) showCluster();
else askForToken();

// Following the cluster: one request at a time, and none while the tab is out of sight.

import { call } from "./api.js";

const INTERVAL = 1000;
const RETRY_INTERVAL = 2000;
const PATIENCE = 5000; // before the page admits that it is behind
const TIMEOUT = 60000;

const waiting = []; // for the next poll to begin, and end
let wake = () => {};

/** Polls now. A preview is drawn over the cluster on show, which must be as new as the plan. */
export function catchUp() {
  return new Promise((resolve) => {
    waiting.push(resolve);
    wake();
  });
}

function rest(milliseconds) {
  return new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, waiting.length ? 0 : milliseconds);
  });
}

/** Calls `onAnswer(identity, overview, lag)`, with a null overview if unchanged. Returns how to stop. */
export function follow({ onAnswer, onTrouble }) {
  const stopped = new AbortController();
  let identity = null;
  let tag = "";

  async function poll() {
    const signal = AbortSignal.any([stopped.signal, AbortSignal.timeout(TIMEOUT)]);
    identity ??= await call("whoami", { signal });
    return call("overview", { query: { unless: tag }, signal });
  }

  async function run() {
    while (!stopped.signal.aborted) {
      const served = waiting.splice(0);
      const slow = setTimeout(onTrouble, PATIENCE, { status: 0 });
      const [answer, refusal] = await poll().then((answer) => [answer], (refusal) => [null, refusal]);
      clearTimeout(slow);
      if (stopped.signal.aborted) return;
      try {
        if (refusal) onTrouble(refusal);
        else onAnswer(identity, answer.tag === tag ? null : answer, answer.lag);
        tag = answer?.tag ?? tag;
      } catch (error) {
        reportError(error); // a fault in drawing must not leave a frozen page that says "Live"
        onTrouble({ status: 500, message: `the page could not show it: ${error.message}` });
      }
      for (const resolve of served) resolve();
      await rest(refusal ? RETRY_INTERVAL : INTERVAL);
      while (document.hidden) {
        await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
      }
    }
  }

  run();
  return () => stopped.abort();
}

// Polls the cluster: one request at a time, and none while the tab is hidden.

import { call } from "./api.js";

const INTERVAL = 1000;
const RETRY_INTERVAL = 2000;
const SLOW_AFTER = 5000; // after this long without an answer, the page says that it is not live
const TIMEOUT = 60000;

const waiting = []; // callers that wait for a new poll to begin and end
let wake = () => {};

/** Polls now. A preview is drawn over the displayed cluster, which must be as new as the plan. */
export function pollNow() {
  return new Promise((resolve) => {
    waiting.push(resolve);
    wake();
  });
}

export async function whileHidden() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

function sleep(milliseconds) {
  return new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, waiting.length ? 0 : milliseconds);
  });
}

/** Calls `onAnswer(identity, overview, lag)`, with a null overview if unchanged. Returns a function that stops polling. */
export function follow({ onAnswer, onError }) {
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
      const slow = setTimeout(onError, SLOW_AFTER, { status: 0 });
      const [answer, failure] = await poll().then((answer) => [answer], (failure) => [null, failure]);
      clearTimeout(slow);
      if (stopped.signal.aborted) return;
      try {
        if (failure) onError(failure);
        else onAnswer(identity, answer.tag === tag ? null : answer, answer.lag);
        tag = answer?.tag ?? tag;
      } catch (error) {
        reportError(error); // a fault in drawing must not leave a frozen page that says "Live"
        onError({ status: 500, message: `the page could not show it: ${error.message}` });
      }
      for (const resolve of served) resolve();
      await sleep(failure ? RETRY_INTERVAL : INTERVAL);
      await whileHidden();
    }
  }

  run();
  return () => stopped.abort();
}

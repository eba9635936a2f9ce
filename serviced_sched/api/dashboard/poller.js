// Loads one thing again and again: one request at a time, and none while the tab is hidden.

import { whileHidden } from "./live.js";

const RETRY_INTERVAL = 2000;
const TIMEOUT = 30000;

export class Poller {
  #stopped = new AbortController();
  #wake = () => {};
  #isDue = false;

  /** `load(signal)` returns a promise of the answer. With an `interval` of null, it loads only when woken. */
  constructor(interval, load, onAnswer, onError) {
    this.#run(interval, load, onAnswer, onError);
  }

  /** Loads again now, or as soon as the request that is under way has ended. */
  wake() {
    this.#isDue = true;
    this.#wake();
  }

  stop() {
    this.#stopped.abort();
    this.#wake();
  }

  async #run(interval, load, onAnswer, onError) {
    const stopped = this.#stopped.signal;
    while (!stopped.aborted) {
      this.#isDue = false;
      let pause = interval;
      try {
        const answer = await load(AbortSignal.any([stopped, AbortSignal.timeout(TIMEOUT)]));
        if (!stopped.aborted) onAnswer(answer);
      } catch (error) {
        if (error.status === undefined) reportError(error);
        if (!stopped.aborted) onError(error);
        if (![400, 403, 404].includes(error.status)) pause = RETRY_INTERVAL;
      }
      await new Promise((resolve) => {
        this.#wake = resolve;
        if (this.#isDue || pause !== null) setTimeout(resolve, this.#isDue ? 0 : pause);
      });
      await whileHidden();
    }
  }
}

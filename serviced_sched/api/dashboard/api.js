// Calls to the agent, and the token that they bear.
//
// The token is in this tab's sessionStorage and goes only into a header. With no cookie, there is
// nothing that a browser would add to a request from another site.

const KEY = "serviced-sched token";

export const hasToken = () => sessionStorage.getItem(KEY) !== null;
export const keepToken = (token) => sessionStorage.setItem(KEY, token.trim());
export const forgetToken = () => sessionStorage.removeItem(KEY);

/** Moves a link's `#token=` out of the address bar. Returns whether there was one. */
export function takeTokenFromLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return false;
  history.replaceState(null, "", location.pathname + location.search);
  keepToken(token);
  return true;
}

export class Refusal extends Error {
  /** `status` is 0 where the agent itself gave no answer. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** With a `body` it is a POST. Unless it `changes` the cluster, it may be sent again. Throws a Refusal. */
export async function call(path, { query = {}, body, signal, changes = false } = {}) {
  const token = sessionStorage.getItem(KEY) ?? "";
  if (!/^[ -~]+$/.test(token)) throw new Refusal(401, "a token is one line of printable ASCII");
  const parameters = String(new URLSearchParams(query));
  const send = async () => {
    const response = await fetch(`v1/${path}${parameters && "?"}${parameters}`, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${token}` },
      body: body && JSON.stringify(body),
      cache: "no-store",
      redirect: "error",
      signal,
    });
    return [response, await response.json()];
  };
  // Browsers drop requests for reasons of their own; see mend.js.
  const [response, answer] = await (changes ? send() : send().catch(send)).catch(() => {
    throw new Refusal(0, "the agent does not answer");
  });
  if (!response.ok) throw new Refusal(response.status, answer?.error ?? `HTTP ${response.status}`);
  return answer;
}

/** A series of questions of which only the last matters, so a slow answer never replaces a newer. */
export class Enquiry {
  #controller = new AbortController();

  drop() {
    this.#controller.abort();
  }

  /** `after` is a promise to wait for first. */
  async ask(path, { after, ...options }, onAnswer, onRefusal) {
    this.drop();
    const { signal } = (this.#controller = new AbortController());
    await after;
    await call(path, { ...options, signal }).then(
      (answer) => signal.aborted || onAnswer(answer),
      (refusal) => signal.aborted || onRefusal(refusal),
    );
  }
}

// Calls to the agent, and the token that they send.
//
// The token is in this tab's sessionStorage and goes only into a header. With no cookie, there is
// nothing that a browser would add to a request from another site.

const KEY = "serviced-sched token";

export const hasToken = () => sessionStorage.getItem(KEY) !== null;
export const saveToken = (token) => sessionStorage.setItem(KEY, token.trim());
export const forgetToken = () => sessionStorage.removeItem(KEY);

/** Moves a link's `#token=` out of the address bar. Returns whether there was one. */
export function takeTokenFromLink() {
  const parts = new URLSearchParams(location.hash.slice(1));
  const token = parts.get("token");
  if (token === null) return false;
  parts.delete("token");
  history.replaceState(null, "", location.pathname + location.search + (parts.size ? `#${parts}` : ""));
  saveToken(token);
  return true;
}

export const STALE = 409; // The cluster has changed since a preview.

export class ApiError extends Error {
  /** `status` is 0 if the agent itself gave no answer. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Calls the API, with POST if there is a `body`. Retries once unless the call `changes` the cluster. Throws an ApiError. */
export const call = (path, options = {}) => request(path, options, (response) => response.json());

/** Like `call`, for an answer that is text of any length. Returns its last `most` characters. */
export function callForText(path, options, most) {
  return request(path, options, async ({ body }) => {
    const reader = body.pipeThrough(new TextDecoderStream()).getReader();
    let text = "";
    for (let part = await reader.read(); !part.done; part = await reader.read()) text = (text + part.value).slice(-most);
    return text;
  });
}

async function request(path, { query = {}, body, signal, changes = false }, read) {
  const token = sessionStorage.getItem(KEY) ?? "";
  if (!/^[ -~]+$/.test(token)) throw new ApiError(401, "a token is one line of printable ASCII");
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
    return [response, await (response.ok ? read(response) : response.json())];
  };
  // Browsers sometimes drop requests; see reload.js.
  const [response, answer] = await (changes ? send() : send().catch(send)).catch(() => {
    throw new ApiError(0, "the agent does not answer");
  });
  if (!response.ok) throw new ApiError(response.status, answer?.error ?? `HTTP ${response.status}`);
  return answer;
}

/** Sends requests of which only the latest matters, so that a slow answer never replaces a newer one. */
export class LatestRequest {
  #controller = new AbortController();

  cancel() {
    this.#controller.abort();
  }

  /** `after` is a promise to wait for first. */
  async send(path, { after, ...options }, onAnswer, onError) {
    this.cancel();
    const { signal } = (this.#controller = new AbortController());
    await after;
    await call(path, { ...options, signal }).then(
      (answer) => signal.aborted || onAnswer(answer),
      (error) => signal.aborted || onError(error),
    );
  }
}

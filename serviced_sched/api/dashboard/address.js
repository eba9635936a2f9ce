// The page's address. A service's page is `#service=APP.NAME`, which needs nothing of the agent or a proxy.

import { el, set } from "./dom.js";

export const serviceInAddress = () => new URLSearchParams(location.hash.slice(1)).get("service") || null;
export const addressOf = (key) => `#${new URLSearchParams({ service: key })}`;
export const serviceLink = (key, ...content) => set(el("a", content), { href: addressOf(key) });

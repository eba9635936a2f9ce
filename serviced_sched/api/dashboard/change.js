// The dialog that previews a change to a service, and then makes exactly that change.
//
// Three things tie the change to its preview. It sends the preview's own request. It sends the
// plan's `expect`, so the agent refuses it if the service has changed since. And just before, it
// previews once more, and asks again if that has another outcome.

import { LatestRequest, STALE, call } from "./api.js";
import { byId, el, fill, set } from "./dom.js";
import { imageName, keyOf, pluralise, slotName, time } from "./format.js";
import { pollNow } from "./live.js";
import { badge, firstRows, instanceRow, notice, withCodeSpans } from "./parts.js";

const CHANGED = "The cluster has changed since the last preview, so nothing was done. This is what would happen now.";
const OUTCOMES = {
  start: "start",
  replace: "be replaced",
  stop: "stop",
  standby: "get a standby",
  pause: "pause",
  resume: "resume",
};

const pathOf = (key, verb) => `services/${encodeURIComponent(key)}/${verb}`;

// Each `request` gives the path, the body and the words of the button, or nothing if its field is not valid.
const CHANGES = {
  scale: {
    title: "Scale",
    request(key) {
      const { validity, valueAsNumber: instances } = byId("change-instances");
      return validity.valid && { path: pathOf(key, "scale"), body: { instances }, words: `Scale to ${instances}` };
    },
  },
  restart: {
    title: "Restart",
    request: (key) => ({ path: "commands/restart", body: { services: [key] }, words: "Restart" }),
  },
  rollback: {
    title: "Roll back",
    request(key) {
      const to = Number(byId("change-version").value);
      return { path: pathOf(key, "rollback"), body: { to }, words: `Roll back to version ${to}` };
    },
  },
};

const changedServices = (plan) => plan.changes.filter((change) => change.service && change.change !== "unchanged");

/** A plan covers the whole cluster. This keeps what concerns the changed services, and whatever would be stopped. */
function outcomeOf(plan) {
  const changed = new Set(changedServices(plan).map(keyOf));
  const isOwn = (row) => changed.has(keyOf(row));
  return {
    actions: plan.actions.filter(isOwn),
    pending: plan.pending.filter(isOwn),
    blocked: plan.blocked.filter(isOwn),
    stopped: plan.actions.filter((row) => !isOwn(row) && row.action === "stop"),
    moved: plan.actions.filter((row) => !isOwn(row) && row.from && row.from !== row.host),
  };
}

/** Leaves out the reasons, whose wording may hold a time. */
function fingerprintOf(plan) {
  const { actions, pending, blocked, stopped } = outcomeOf(plan);
  const steps = [actions, pending, blocked, stopped].map((rows) => rows.map((row) => [slotName(row), row.action, row.from, row.host].join()).sort());
  return JSON.stringify([plan.expect, steps]);
}

export class ChangeDialog {
  #kind;
  #key;
  #request = new LatestRequest();
  #previewed = null; // the request whose plan is shown, with that plan
  #isSubmitting = false;

  /** `onLostFocus` is called if the button that opened the dialog has gone when it closes. */
  constructor(onLostFocus) {
    byId("change-options").addEventListener("input", () => this.#preview());
    byId("change-options").addEventListener("submit", (event) => event.preventDefault());
    // A double click or a held key must not confirm a new preview that nobody has read.
    byId("confirm-change").addEventListener("click", ({ detail }) => detail > 1 || this.#confirm());
    byId("confirm-change").addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
    byId("change").addEventListener("close", () => {
      if (!byId("change").open) this.#request.cancel();
      if (document.activeElement === document.body) onLostFocus();
    });
  }

  open(kind, key, { service, versions }, version) {
    if (this.#isSubmitting) return;
    [this.#kind, this.#key] = [kind, key];
    const earlier = versions.filter((each) => !each.current).toReversed();
    const option = (each) => set(el("option", `${each.version} · ${imageName(each)} · ${time(each.applied)}`), { value: each.version });
    byId("change-version").replaceChildren(...earlier.map(option));
    byId("change-version").value = version || (earlier.find((each) => each.revision !== service.revision) ?? earlier[0])?.version;
    byId("change-instances").value = kind === "scale" ? service.instances : "";
    for (const label of byId("change-options").children) label.hidden = label.dataset.for !== kind;
    fill(byId("change-title"), `${CHANGES[kind].title} ${key}`);
    byId("change").showModal();
    if (kind === "scale") byId("change-instances").select();
    if (kind === "rollback") byId("change-version").focus();
    this.#preview();
  }

  close() {
    byId("change").close();
  }

  #preview(preface) {
    const request = CHANGES[this.#kind].request(this.#key);
    this.#request.cancel();
    fill(byId("confirm-change"), request?.words ?? CHANGES[this.#kind].title);
    this.#show(null, notice("idle", request ? "Calculating…" : "Type a whole number of instances."));
    if (!request) return;
    this.#request.send(
      request.path,
      { body: { ...request.body, dry_run: true } },
      (plan) => this.#show({ ...request, plan }, preface && notice("warn", preface)),
      (error) => this.#show(null, notice("bad", withCodeSpans(error.message))),
    );
  }

  #show(previewed, message) {
    const plan = previewed?.plan;
    this.#previewed = plan && changedServices(plan).length ? previewed : null;
    fill(byId("change-outcome"), message, plan && summarise(plan, this.#key));
    fill(byId("change-rows"), plan && outcomeRows(outcomeOf(plan)));
    byId("change-rows").hidden = !byId("change-rows").firstChild;
    // A disabled button would lose the focus.
    set(byId("confirm-change"), { "aria-disabled": !this.#previewed });
  }

  async #confirm() {
    if (!this.#previewed) return;
    const [previewed, dialog] = [this.#previewed, byId("change")];
    const { path, body } = previewed;
    this.#show(null, notice("idle", "Checking the preview…"));
    // Closing the dialog, or typing in it, cancels this request, and then nothing is changed.
    this.#request.send(
      path,
      { body: { ...body, dry_run: true } },
      async (plan) => {
        if (fingerprintOf(plan) !== fingerprintOf(previewed.plan)) return this.#show({ ...previewed, plan }, notice("warn", CHANGED));
        this.#show(null, notice("idle", "Submitting…"));
        byId("change-options").inert = this.#isSubmitting = true;
        const error = await call(path, { body: { ...body, expect: plan.expect }, changes: true }).then(() => null, (error) => error);
        byId("change-options").inert = this.#isSubmitting = false;
        pollNow();
        if (!error) return dialog.close();
        if (!dialog.open) dialog.showModal();
        if (error.status === STALE) return this.#preview(CHANGED);
        const caution = [0, 503].includes(error.status) && " It may have been stored; look under Events before you try again.";
        this.#show(null, notice("bad", withCodeSpans(`${error.message}.`), caution));
      },
      (error) => this.#show(null, notice("bad", withCodeSpans(`Nothing was changed: ${error.message}.`))),
    );
  }
}

function summarise(plan, key) {
  const changed = changedServices(plan);
  if (!changed.length) return notice("idle", "This would change nothing.");
  const { actions, pending, blocked, stopped, moved } = outcomeOf(plan);
  const count = (rows, words) => rows.length > 0 && `${pluralise(rows.length, "instance")} ${words}.`;
  const sentences = [...Map.groupBy(actions, (row) => row.action)].map(([action, rows]) => count(rows, `would ${OUTCOMES[action] ?? action}`));
  const fields = changed.find((change) => keyOf(change) === key)?.fields.filter((field) => !["instances", "restarts"].includes(field));
  const others = changed.map(keyOf).filter((each) => each !== key);
  return [
    notice("info", sentences.join(" ") || "No instance would start or stop now.", fields?.length > 0 && ` It changes ${fields.join(", ")}.`),
    others.length > 0 && notice("warn", `It also affects ${others.join(", ")}.`),
    pending.length + blocked.length > 0 && notice("bad", [count(pending, "would have no host"), count(blocked, "would be blocked")].filter(Boolean).join(" ")),
    stopped.length + moved.length > 0 && notice("warn", [count(stopped, "of other services would stop"), count(moved, "of other services would move")].filter(Boolean).join(" ")),
    plan.warnings.map((warning) => notice("warn", withCodeSpans(warning))),
  ];
}

function outcomeRows({ actions, pending, blocked, stopped, moved }) {
  const where = (row) => (row.from && row.from !== row.host ? `${row.from} → ${row.host}` : `on ${row.host}`);
  const step = (row, reason) => instanceRow(row, [el("span", where(row)), badge(row.action, row.action === "stop" ? "warn" : "info")], reason);
  return [
    firstRows(pending, (row) => instanceRow(row, badge("pending", "bad"), row.reason)),
    firstRows(blocked, (row) => instanceRow(row, badge("blocked"), row.reason)),
    firstRows([...stopped, ...moved], (row) => step(row, row.reason)),
    firstRows(actions, (row) => step(row)),
  ];
}

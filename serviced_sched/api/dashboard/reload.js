// Loads the page again if one of its files did not arrive. Chromium drops requests whenever a
// network interface comes or goes, which on a Docker host is whenever a container starts or stops.

{
  const KEY = "serviced-sched reloads";
  const MAX_RELOADS = 5;
  let isBroken = false;

  addEventListener("error", ({ target }) => {
    isBroken ||= target instanceof HTMLScriptElement || target.rel === "stylesheet";
  }, { capture: true });

  addEventListener("load", () => {
    const reloads = Number(sessionStorage.getItem(KEY));
    sessionStorage.removeItem(KEY);
    if (isBroken && reloads < MAX_RELOADS) {
      sessionStorage.setItem(KEY, reloads + 1);
      setTimeout(() => location.reload(), 500);
    }
  });
}

// Talks to the controller: the token, requests, and whether it still answers.

const TOKEN_KEY = "orch-token";
const TIMEOUT_MS = 120_000;
const PULSE_MS = 2000;
const PULSE_TIMEOUT_MS = 4000;

/** `status` is the HTTP status, or 0 if there was no answer. */
class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

const isSignedIn = () => sessionStorage.getItem(TOKEN_KEY) !== null;
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Leaves out the parameters that have no value. */
function withQuery(path, parameters = {}) {
  const query = String(
    new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)),
  );
  return query ? `${path}?${query}` : path;
}

/** Paths are relative, so that the page also works under a proxy's prefix. */
async function ask(path, body) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: {
      Authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}`,
      "Content-Type": "application/json",
    },
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => Promise.reject(new Refusal("The controller does not answer.", 0)));
  if (response.ok) return response;
  if (response.status === 401) {
    signOut();
    showProblem("That is not this controller's token.");
  }
  const refusal = await response.json().catch(() => ({}));
  throw new Refusal(
    refusal.error ?? `The controller answered ${response.status}.`,
    response.status,
  );
}

const askJson = async (path) => (await ask(path)).json();

const answers = (path) =>
  ask(path).then(
    () => true,
    () => false,
  );

let shownProblem = null;

/** It stays in view until it is dismissed, the user does something else, or `hasPassed` says so. */
async function showProblem(message, hasPassed = null) {
  const own = (shownProblem = {});
  byId("problem").hidden = !message;
  byId("problem-text").textContent = message;
  while (hasPassed && shownProblem === own) {
    await pause(PULSE_MS);
    const isOver = !document.hidden && (await hasPassed().catch(() => false));
    if (isOver && shownProblem === own) showProblem("");
  }
}

/** Shows why a request failed, until the controller, its store and its workers are all back. */
async function showFailure({ message, status, hasPassed }) {
  const isReady = () => answers("page/ready");
  if (!isSignedIn()) return;
  if (status === 0) return showProblem(message, () => answers("healthz"));
  showProblem(message, hasPassed);
  const own = shownProblem;
  // The same status has other causes, such as too many open sessions.
  if (status === 503 && !(await isReady()) && shownProblem === own) showProblem(message, isReady);
}

/** A request of its own, since others can be slow for good reasons. */
async function followPulse() {
  for (let heard = new Date(); ; await pause(PULSE_MS)) {
    if (document.hidden) continue;
    const options = { cache: "no-store", signal: AbortSignal.timeout(PULSE_TIMEOUT_MS) };
    const isUp = await fetch("healthz", options).then(
      (response) => response.ok,
      () => false,
    );
    if (isUp && byId("view").disabled) dispatchEvent(new Event("refresh"));
    heard = isUp ? new Date() : heard;
    byId("view").disabled = !isUp;
    byId("silence").hidden = isUp;
    byId("heard").textContent = MOMENT.format(heard);
  }
}

function signOut() {
  sessionStorage.removeItem(TOKEN_KEY);
  showView();
}

async function signIn() {
  const token = byId("token").value.trim();
  byId("token").value = "";
  if (/[^ -~]/.test(token)) return showProblem("No token has such characters. Copy it again.");
  sessionStorage.setItem(TOKEN_KEY, token);
  await ask("v1/store").then(showView, showFailure);
}

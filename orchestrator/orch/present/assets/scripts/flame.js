// A flame graph with callers on top. A click zooms in on a frame, or back out to a caller.

const FRAME_PX = 20;
const NARROWEST = 0.002;
const NARROWEST_NAMED_PX = 30;
const LETTER_PX = 7;
// A frame that takes this much more of the time than on the peers gets the full colour.
const FULL_EXCESS = 0.25;
// A difference is coloured from this share of the time, and from this many standard errors.
const LEAST_EXCESS = 0.02;
const LEAST_ERRORS = 2.5;
// Samples are taken at random moments and last until the next, which doubles their variance.
const SAMPLE_SPREAD = 2;

/** Returns a function that gives, for a location, an action that shows its frame, if it has one. */
function showFlames(container, flames) {
  const graph = html("div", { class: "flame" });
  const key = html("div", { class: "legend" });
  const note = html("p", { class: "note" });
  const unfold = html("input", { type: "checkbox", onchange: () => choose(chosen) });
  let chosen, root;
  const choose = (index) => {
    const flame = flames[(chosen = index)];
    root = callTree(flame, unfold.checked);
    key.replaceChildren(...flameLegend(root.peers === null ? null : flame.against));
    note.textContent = `Width is the share of ${flame.measure}${sampleNote(flame)}. Click a frame to zoom. ${flame.note}`;
    zoom(graph, root);
  };
  const tabs = choices(
    flames.map((flame) => flame.title),
    choose,
  );
  const hasTorch = flames.some((flame) => flame.frames.some(([, place]) => isTorch(place)));
  container.replaceChildren(
    html(
      "div",
      { class: "toolbar" },
      tabs,
      hasTorch && html("label", {}, unfold, " All of torch's frames"),
      key,
    ),
    html("div", { class: "scroll" }, graph),
    note,
  );
  choose(0);
  return (location) => {
    const index = flames.findIndex((flame) =>
      flame.frames.some(([name, place]) => isAt({ name, place }, location)),
    );
    return (
      index >= 0 &&
      (() => {
        unfold.checked ||= !widestAt(callTree(flames[index], false), location);
        tabs.children[index].click();
        zoom(graph, widestAt(root, location));
        graph.querySelector(".focus").scrollIntoView({ block: "center" });
      })
    );
  };
}

function sampleNote({ samples, peers_samples, against }) {
  if (!samples) return "";
  return `, from ${short(samples)} samples${peers_samples ? ` against ${short(peers_samples)} on ${against}` : ""}`;
}

const isTorch = (place) => place.startsWith("torch/");
const pathParts = (place) => place.split(/[/\\]/);
const isAt = ({ name, place }, location) =>
  location === `${pathParts(place).at(-1)} in ${name.split(".").at(-1)}`;

function widestAt(node, location) {
  if (isAt(node, location)) return node;
  const found = node.callees.map((callee) => widestAt(callee, location)).filter(Boolean);
  return found.sort((a, b) => b.share - a.share)[0];
}

/** Boxes come callers first, each with its depth. */
function callTree(flame, withAllOfTorch) {
  const path = [];
  for (const [depth, frame, share, peers] of flame.boxes) {
    const [name, place, own] = flame.frames[frame];
    path[depth] = { name, place, own, share, peers, flame, callees: [] };
    path[depth - 1]?.callees.push(path[depth]);
  }
  return linked(withAllOfTorch ? path[0] : folded(path[0]), null);
}

function linked(node, caller) {
  Object.assign(node, { caller, depth: caller ? caller.depth + 1 : 0 });
  node.callees.forEach((callee) => linked(callee, node));
  return node;
}

/** Keeps a frame of torch's only for its own time. What it calls moves up to its caller. */
function folded(node) {
  const byFrame = new Map();
  for (const callee of node.callees.flatMap(lifted)) {
    const key = `${callee.place} ${callee.name}`;
    const { share = 0, peers = 0, callees = [] } = byFrame.get(key) ?? {};
    byFrame.set(key, {
      ...callee,
      share: share + callee.share,
      peers: callee.peers === null ? null : peers + callee.peers,
      callees: [...callees, ...callee.callees],
    });
  }
  return { ...node, callees: [...byFrame.values()].map(folded).sort((a, b) => b.share - a.share) };
}

function lifted(node) {
  if (!isTorch(node.place)) return [node];
  const own = (key) =>
    node[key] && node.callees.reduce((rest, callee) => rest - callee[key], node[key]);
  const self = { ...node, share: own("share"), peers: own("peers"), callees: [] };
  return [...node.callees.flatMap(lifted), ...(self.share >= NARROWEST / 2 ? [self] : [])];
}

function zoom(graph, focus) {
  const boxes = [];
  const graphPx = graph.clientWidth;
  let deepest = 0;
  const place = (node, left, width, role) => {
    const box = frameBox(node, left, width, role, width * graphPx);
    box.addEventListener("click", () => zoom(graph, node));
    boxes.push(box);
    deepest = Math.max(deepest, node.depth);
  };
  const descend = (node, left) => {
    place(node, left, node.share / focus.share, node === focus && node.caller ? "focus" : "");
    for (const callee of node.callees) {
      if (callee.share / focus.share >= NARROWEST) descend(callee, left);
      left += callee.share / focus.share;
    }
  };
  for (let node = focus.caller; node; node = node.caller) place(node, 0, 1, "caller");
  descend(focus, 0);
  graph.style.height = `${(deepest + 1) * FRAME_PX}px`;
  graph.replaceChildren(...boxes);
}

function frameBox(node, left, width, role, widthPx) {
  const { against, measure, samples } = node.flame;
  const count = samples ? ` (${short(Math.round(node.share * samples))} of ${short(samples)} samples)` : "";
  const peers =
    node.peers === null
      ? ""
      : `, against ${number(100 * node.peers)}% on ${against}${isNoise(node) ? ", which is within the noise" : ""}`;
  const share = `${number(100 * node.share)}% of the ${measure}${count}${peers}`;
  const [name, place] = [shortName(node, widthPx), shortPlace(node)];
  const position = `top: ${node.depth * FRAME_PX}px; left: ${percent(left)}`;
  return html(
    "button",
    {
      class: `${role} ${node.own ? "own" : ""} ${widthPx < NARROWEST_NAMED_PX ? "narrow" : ""}`,
      style: `${position}; width: ${percent(width)}; background: ${frameColour(node)}`,
      "data-tip": [node.name, node.place, share].filter(Boolean).join("\n"),
    },
    html("b", {}, name),
    html("span", {}, fits(`${name} ${place}`, widthPx) ? place : pathParts(place).at(-1)),
  );
}

const fits = (text, widthPx) => (text.length + 1) * LETTER_PX < widthPx;

/** A function's own name tells it apart, so its class is the first thing to go. */
function shortName({ name, place }, widthPx) {
  if (!place) return name;
  const local = name.split("<locals>.").at(-1);
  return fits(local, widthPx) ? local : local.split(".").at(-1);
}

/** The folder and the file, after the package if it is a library's. */
function shortPlace({ place, own }) {
  const parts = pathParts(place);
  if (own || !parts[0] || parts.length < 3) return parts.slice(-2).join("/");
  return parts.length > 3 ? [parts[0], "…", ...parts.slice(-2)].join("/") : place;
}

/** Whether a frame's two shares are too near to be told apart, with the samples that there are. */
function isNoise({ share, peers, flame }) {
  // In a comparison the other side's shares are scaled, so that its whole is not 1.
  const [[, , , scale]] = flame.boxes;
  const variance = (part, samples) => {
    // Two samples are added each way, so that a share of 0 or 1 is not taken as certain.
    const smoothed = (part * samples + 2) / (samples + 4);
    return samples ? (SAMPLE_SPREAD * smoothed * (1 - smoothed)) / (samples + 4) : 0;
  };
  const error = Math.sqrt(
    variance(share, flame.samples) + scale ** 2 * variance(peers / scale, flame.peers_samples),
  );
  return Math.abs(share - peers) < Math.max(LEAST_EXCESS, LEAST_ERRORS * error);
}

function frameColour(node) {
  if (node.peers === null) return node.own ? "var(--own-code)" : "var(--library)";
  if (isNoise(node)) return "var(--library)";
  const excess = node.share - node.peers;
  const strength = percent(Math.min(Math.abs(excess) / FULL_EXCESS, 1));
  return `color-mix(in oklab, var(--${excess > 0 ? "more" : "less"}) ${strength}, var(--library))`;
}

function flameLegend(against) {
  return against
    ? [legendItem("var(--more)", `more than on ${against}`), legendItem("var(--less)", "less"), legendItem("var(--library)", "within the noise")]
    : [legendItem("var(--own-code)", "your code"), legendItem("var(--library)", "libraries")];
}

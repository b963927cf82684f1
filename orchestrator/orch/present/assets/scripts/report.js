// Draws each part of the report that has data.

const data = JSON.parse(byId("data").textContent);

function showMachines(container, charts) {
  const nodes = [...new Set(charts.sources.map((source) => source.node))];
  const draw = (node) => drawCharts(container, charts, node);
  if (nodes.length > 1) container.before(nodePicker(nodes, `All ${nodes.length} nodes`, draw));
  draw("");
}

/** A finding's line becomes a button, where a flame graph has its frame. */
function leadToFrames(reveal) {
  for (const where of document.querySelectorAll(".where")) {
    const onclick = reveal(where.textContent);
    if (onclick) where.replaceChildren(html("button", { onclick }, where.textContent));
  }
}

if (data.breakdown) {
  const [title, shares, note] = data.breakdown;
  byId("accounting").append(accountingBar(title, shares), note && html("p", { class: "note" }, note));
}
if (byId("roofline")) showRoofline(byId("roofline"), data.roofline);
if (byId("run-charts")) showRun(byId("run-charts"), data.run);
if (byId("step-map")) showSteps(byId("step-map"), data.steps);
if (byId("stage-map")) showStages(byId("stage-map"), data.steps);
if (byId("flames")) leadToFrames(showFlames(byId("flames"), data.flames));
if (byId("memory-flames")) leadToFrames(showFlames(byId("memory-flames"), data.memory_flames));
if (byId("charts")) showMachines(byId("charts"), data.charts);
document.querySelectorAll("table").forEach(enliven);

// Inside the live page's frame, following a link to a section would leave the report.
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    byId(link.getAttribute("href").slice(1)).scrollIntoView();
  });
}

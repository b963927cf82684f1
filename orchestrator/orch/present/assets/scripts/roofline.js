// Draws the costliest operators beneath the two peaks of their GPU, on logarithmic axes.

function showRoofline(container, roof) {
  // A drawing that was shrunk to fit a phone would have labels too small to read.
  const width = Math.min(Math.max(container.clientWidth - 24, 300), 1000);
  const [height, left, bottom, margin] = [280, 44, 34, 18];
  const knee = roof.per_second / roof.bytes_per_second;
  const decades = (values) => [
    Math.floor(Math.log10(Math.min(...values))),
    Math.ceil(Math.log10(Math.max(...values))),
  ];
  const across = decades([knee / 10, knee * 2, ...roof.points.map((one) => one.per_byte)]);
  const leastRate = roof.bytes_per_second * 10 ** across[0];
  const up = decades([leastRate, roof.per_second, ...roof.points.map((one) => one.per_second)]);
  const along = (value, [low, high]) => (Math.log10(value) - low) / (high - low);
  const x = (value) => left + along(value, across) * (width - left - margin);
  const y = (value) => height - bottom - along(value, up) * (height - bottom - margin);
  const ticks = ([low, high]) => Array.from({ length: high - low + 1 }, (_, n) => 10 ** (low + n));
  const longest = Math.max(...roof.points.map((one) => one.ms));

  const grid = [
    ticks(across).map((value) => [
      svg("line", { x1: x(value), x2: x(value), y1: margin, y2: height - bottom }),
      svg("text", { class: "time", x: x(value), y: height - bottom + 12 }, short(value)),
    ]),
    ticks(up).map((value) => [
      svg("line", { x1: left, x2: width - margin, y1: y(value), y2: y(value) }),
      svg("text", { class: "value", x: left - 4, y: y(value) + 3 }, short(value / 1e12)),
    ]),
    svg("text", { class: "time", x: width / 2, y: height - 4 }, "operations for each byte moved"),
  ];
  const top = y(roof.per_second);
  const peaks = svg("path", { d: `M${left},${y(leastRate)} L${x(knee)},${top} H${width - margin}` });
  const points = roof.points.map((one) => {
    const share = one.per_second / Math.min(roof.per_second, roof.bytes_per_second * one.per_byte);
    return svg("circle", {
      cx: x(one.per_byte),
      cy: y(one.per_second),
      r: 3 + 9 * Math.sqrt(one.ms / longest),
      "data-tip": `${one.name}\n${number(one.ms)} ms a step, at ${Math.round(100 * share)}% of its roof`,
    });
  });
  const about = "in TFLOP/s. An operator's area is its time, and the line is the GPU's peak.";
  container.append(
    html(
      "figure",
      { class: "charts roofline" },
      html("figcaption", {}, "Roofline", html("span", {}, about)),
      svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Roofline" }, grid, peaks, points),
    ),
  );
}

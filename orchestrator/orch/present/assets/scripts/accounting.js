// A mean step as one bar, split into useful work and what is lost.

const PLAIN_SHARES = {
  "useful work": "var(--good)",
  "usual step": "var(--good)",
  unexplained: "var(--band)",
};
const LOSS_COLOURS = [
  "var(--blame)",
  "var(--line-2)",
  "var(--line-3)",
  "var(--line-6)",
  "var(--line-5)",
];

function accountingBar(title, shares) {
  const losses = shares.filter(({ name }) => !PLAIN_SHARES[name]).sort((a, b) => b.ms - a.ms);
  const colour = (share) =>
    PLAIN_SHARES[share.name] ?? LOSS_COLOURS[losses.indexOf(share) % LOSS_COLOURS.length];
  const label = ({ name, ms }) => `${name.replaceAll("_", " ")} ${number(ms)} ms`;
  const part = (share) =>
    html("i", {
      style: `flex: ${1000 * share.ms}; background: ${colour(share)}`,
      "data-tip": label(share),
    });
  return html(
    "div",
    { class: "accounting" },
    html("h3", {}, title),
    html("div", { class: "parts" }, shares.map(part)),
    html(
      "div",
      { class: "legend" },
      shares.map((share) => legendItem(colour(share), label(share))),
    ),
  );
}

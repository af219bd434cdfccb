// The plan's content, and what every part of the page uses. Text from the plan only ever becomes text nodes.

const plan = JSON.parse(document.getElementById("content").textContent);
const nodes = plan.nodes.map(([name, device, start, end, inputs, bytes, ...texts], id) => {
  const [op, kind, type, reason, source, peer] = texts.map((k) => plan.texts[k]);
  return { id, name, device, start, end, inputs, bytes, op, kind, type, reason, source, peer, readers: [] };
});
for (const node of nodes) for (const input of node.inputs) nodes[input].readers.push(node.id);
const code = new Map(plan.code);
const [estimated, measured] = [plan.estimated, plan.measured].map((spans) =>
  spans.map(([device, start, end, kind, what]) => {
    const node = typeof what === "number" ? nodes[what] : { name: what, id: null };
    return { device, start, end, kind, name: node.name, id: node.id };
  }),
);

const byId = (id) => document.getElementById(id);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const brief = (source) => source.replace(/^.*[\\/]/, "");

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

function styled(made, pixels) {
  for (const [name, value] of Object.entries(pixels)) made.style[name] = `${value}px`;
  return made;
}

function formatBytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return power ? `${(size / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : `${size} B`;
}

function formatSeconds(seconds, digits = 3) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(digits))} ${unit}`;
}

// The graph, the timeline and the details all follow one chosen node.
const followers = [];
function choose(id) {
  for (const follow of followers) follow(nodes[id]);
}

function link(id, text = nodes[id].name) {
  return element("button", { className: "link", onclick: () => choose(id) }, text);
}

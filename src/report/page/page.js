const state = {selected: -1, matches: new Set(), matchingScopes: new Set()};
const savedNodes = new Set(data.saved.map(tensor => tensor.node));
const byId = id => document.getElementById(id);

const scopesAround = [];
function noteScopes(scope, outer) {
  const around = [...outer, scope];
  for (const box of data.scopes[scope].boxes) {
    if ("scope" in box) noteScopes(box.scope, around);
    else scopesAround[box.node] = around;
  }
}
Object.values(data.roots).forEach(root => noteScopes(root, []));

const diagrams = Object.fromEntries(Object.keys(data.roots).map(phase => [phase, new Diagram(phase)]));
const details = html("div", {class: "scroller padded"});
const redraw = () => Object.values(diagrams).forEach(diagram => diagram.draw());

function showTab(id) {
  for (const section of document.querySelectorAll("main > section")) section.hidden = section.id !== id;
  markCurrent(byId(`tab-${id}`));
}

function showStep(number) {
  showTab("kernels");
  stepRows[number].click();
  stepRows[number].scrollIntoView({block: "center"});
}

function goTo(number) {
  showTab("graph");
  select(number);
  diagrams[data.nodes[number].phase].reveal(number);
}

function select(number) {
  state.selected = number;
  redraw();
  const node = data.nodes[number];
  const part = (title, lines) => lines.length > 0 && [html("h3", {}, title), lines.map(line => html("p", {}, line))];
  const typed = (name, type) => [name, " ", html("code", {class: "faint"}, type)];
  const users = [...data.nodes.keys()].filter(user => data.nodes[user].operands.some(operand => operand.node === number));
  const steps = [...data.steps.keys()].filter(step => data.steps[step].nodes.includes(number));
  details.replaceChildren(html("div", {},
    html("h3", {}, `${node.phase} node`), html("pre", {}, node.call),
    part("Results", node.results.map(({name, type}) => typed(html("code", {}, name), type))),
    part("From", [node.module, node.source].filter(Boolean)),
    part("Operands", node.operands.map(({name, type, node: producer}) =>
      typed(producer === undefined ? html("code", {}, name) : link(name, () => goTo(producer)), withoutStrides(type)))),
    part("Used by", users.map(user => typed(link(nameOf(data.nodes[user]), () => goTo(user)), data.nodes[user].phase))),
    part("Runs in", steps.map(step => typed(link(data.steps[step].name, () => showStep(step)), `step ${step}`)))));
}

function showLegend() {
  const kinds = {pointwise: "elementwise, and fused", reduction: "a reduction", routine: "a product or the like",
                 opaque: "a custom, native or libtorch op", view: "a view, which is free"};
  details.replaceChildren(html("div", {},
    html("p", {class: "faint", style: "margin-top: 12px"}, "Click a group to open it, and a node or a saved tensor to see where it comes from and where it goes."),
    html("h3", {}, "Nodes"),
    Object.entries(kinds).map(([kind, text]) => html("p", {}, html("span", {class: `swatch ${kind}`}), text)),
    html("p", {}, html("span", {class: "swatch", style: "background: var(--saved); border: 0; border-radius: 6px"}), "saved for backward"),
    !data.hasLayout && html("p", {style: "margin-top: 12px"}, "Install Graphviz to have the arrows drawn.")));
}

function savedPane() {
  const largest = data.saved.reduce((most, tensor) => Math.max(most, tensor.bytes), 1);
  const rows = data.saved.map(tensor => {
    const element = row([tensor.name, bytes(tensor.bytes)], [withoutStrides(tensor.type)], () => {
      markCurrent(element);
      state.matches = new Set(tensor.readers);
      goTo(tensor.node);
      if (tensor.readers.length) diagrams.backward.reveal(tensor.readers[0]);
    });
    element.title = data.nodes[tensor.node].module;
    element.append(html("div", {class: "meter", style: `width: ${Math.max(1, 100 * tensor.bytes / largest)}%`}));
    return element;
  });
  return pane({id: "saved"}, ["Saved ", faint(bytes(data.report.saved_bytes))], null, html("div", {class: "scroller"}, rows));
}

const searchable = data.nodes.map(node =>
  [node.op, node.phase, node.module, node.source, ...node.results.flatMap(({name, type}) => [name, type])].join(" ").toLowerCase());

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = words.length ? [...searchable.keys()].filter(node => words.every(word => searchable[node].includes(word))) : [];
  state.matches = new Set(found);
  state.matchingScopes = new Set(found.flatMap(node => scopesAround[node]));
  redraw();
  const matches = byId("matches");
  matches.hidden = words.length === 0;
  matches.replaceChildren(html("p", {class: "faint"}, counted(found.length, "node")), ...found.slice(0, 100).map(number => {
    const node = data.nodes[number];
    return row([`${nameOf(node)} = ${node.op}`, node.phase], [node.module, withoutStrides(node.results[0]?.type ?? "")], () => {
      matches.hidden = true;
      goTo(number);
    });
  }));
}

function showFigures() {
  const report = data.report;
  const total = counts => Object.values(counts).reduce((a, b) => a + b, 0);
  const figures = [
    [data.nodes.length.toLocaleString("en"), "nodes"],
    [data.rewrites.length, "rewrites"],
    data.steps.length > 0 && [report.forward_kernels + report.backward_kernels, "kernels"],
    data.steps.length > 0 && [total(report.routines), "routine calls"],
    [total(report.fallbacks), "fallbacks", Object.keys(report.fallbacks).join(", ")],
    "backward" in data.roots && [bytes(report.saved_bytes), `saved in ${counted(report.saved_tensors, "tensor")}`],
    data.steps.length > 0 && [bytes(report.arena_bytes), "arena"],
    [`${total(report.stage_seconds).toFixed(1)} s`, "to compile"],
  ];
  byId("figures").append(...figures.filter(Boolean).map(([value, name, title]) =>
    html("span", {title: title ?? ""}, html("b", {}, value), faint(name))));
}

byId("tabs").append(...["Graph", "Rewrites", "Kernels", "Memory"].map(name =>
  html("button", {id: `tab-${name.toLowerCase()}`, onclick: () => showTab(name.toLowerCase())}, name)));
byId("graph").append(diagrams.forward.element, ...(diagrams.backward ? [savedPane(), diagrams.backward.element] : []),
                     pane({id: "details"}, "Details", null, details));
byId("search").addEventListener("input", search);
byId("search").addEventListener("focus", search);
document.addEventListener("click", event => { if (!event.target.closest("#finder")) byId("matches").hidden = true; });
document.addEventListener("keydown", event => {
  const isSearching = event.target === byId("search");
  if (event.key === "Enter" && isSearching) byId("matches").querySelector(".row")?.click();
  if (event.key === "Escape") byId("matches").hidden = true;
  if (event.key === "/" && !isSearching) {
    event.preventDefault();
    byId("search").focus();
  }
});
showFigures();
showLegend();
listRewrites();
const stepRows = listKernels();
chartMemory();
showTab("graph");
redraw();
Object.values(diagrams).forEach(diagram => diagram.centre());

// The tabs beside the graph. Each is a list, and what its current entry shows.
function listing(section, title, rows, nothing) {
  const shown = html("div", {class: "scroller padded"}, html("p", {class: "faint"}, nothing));
  const elements = rows.map(([first, second, describe, kind]) => {
    const element = row(first, second, () => {
      markCurrent(element);
      shown.replaceChildren(html("div", {}, describe()));
      shown.scrollTo(0, 0);
    });
    if (kind) element.classList.add(kind);
    return element;
  });
  const list = pane({class: "pane list"}, title, null, html("div", {class: "scroller"}, elements));
  document.getElementById(section).append(list, html("div", {class: "pane"}, shown));
  return elements;
}

function listRewrites() {
  const misses = new Map(data.rules.map(rule => [rule.name, rule.misses]));
  const hits = new Map(data.rules.map(rule => [rule.name, rule.hits]));
  const rows = [...new Set([...misses.keys(), ...data.rewrites.map(rewrite => rewrite.rule)])].flatMap(name => {
    const own = data.rewrites.filter(rewrite => rewrite.rule === name);
    const near = misses.get(name) ?? [];
    const outcome = `${counted(hits.get(name) ?? own.length, "hit")}${near.length ? `, ${near.length} near` : ""}`;
    const describeRule = () => [
      html("h3", {}, "Rule"), html("p", {}, html("code", {}, name), `: ${outcome}`), html("h3", {}, "Near misses, the closest first"),
      near.length ? near.map(miss => html("pre", {class: "miss"}, miss)) : faint("None."),
    ];
    return [[[name, outcome], null, describeRule, "heading"], ...own.map(({place, before, after}) => {
      const [, node, where] = place.match(/node (\S*) ?\([^,)]*(?:, )?(.*)\)$/) ?? [null, "the whole graph", ""];
      return [[node], [where], () => [
        html("h3", {}, "Rewrite"), html("p", {}, html("code", {}, name), place && ` at ${place}`),
        html("h3", {}, "Before"), html("pre", {class: "before"}, before.join("\n") || "Nothing was removed."),
        html("h3", {}, "After"), html("pre", {class: "after"}, after.join("\n") || "Nothing was added."),
      ]];
    })];
  });
  const elements = listing("rewrites", "Rules and their rewrites", rows, "No rule was given, and no built-in one applied.");
  (elements.find(element => !element.classList.contains("heading")) ?? elements[0])?.click();
}

function opsOf(step) {
  const computing = step.nodes.map(number => data.nodes[number]).filter(node => node.kind !== "view");
  return [...new Set(computing.map(node => node.op.split(".")[1]))].join(", ");
}

function listKernels() {
  const rows = data.steps.map((step, number) => [
    [step.name, `${step.phase} step ${number}`], [opsOf(step), bytes(step.moved)], () => [
      html("h3", {}, step.source < 0 ? "Routine" : "Kernel"),
      html("p", {}, html("code", {}, step.name), ` moves ${bytes(step.moved)}`, step.flops > 0 && ` in ${scaled(step.flops, "FLOP")}`,
           `, while the arena holds ${bytes(step.live)}.`),
      html("h3", {}, counted(step.nodes.length, "node")),
      html("div", {class: "chips"}, step.nodes.map(node =>
        html("button", {class: data.nodes[node].kind, title: data.nodes[node].call, onclick: () => goTo(node)}, nameOf(data.nodes[node])))),
      step.source >= 0 && [html("h3", {}, "Source"), html("pre", {}, data.sources[step.source])],
    ],
  ]);
  const elements = listing("kernels", "Steps, as they run", rows, "A graph that is only emitted has no kernels.");
  elements[0]?.click();
  return elements;
}

function chartMemory() {
  const [width, height, left, top] = [1100, 380, 70, 30];
  const peak = data.steps.reduce((most, step) => Math.max(most, step.live), 0);
  const unit = 10 ** Math.floor(Math.log10(Math.max(peak, 1) / 2));
  const tick = unit * ([1, 2, 5].find(factor => peak <= 6 * factor * unit) ?? 10);
  const ticks = Array.from({length: Math.ceil(Math.max(peak, 1) / tick) + 1}, (_, i) => i * tick);
  const x = step => left + step * (width - left) / data.steps.length;
  const y = amount => top + (height - top) * (1 - amount / ticks.at(-1));
  const describe = (step, number) => `Step ${number}, ${step.name} (${opsOf(step)}): ${bytes(step.live)}`;
  const highest = data.steps.findIndex(step => step.live === peak);
  const pointed = html("p", {class: "faint"}, "Point at a step to name it, and click to see its kernel.");
  const areas = ["forward", "backward"].map(phase => {
    const own = [...data.steps.keys()].filter(number => data.steps[number].phase === phase);
    const outline = own.map(number => `V${y(data.steps[number].live)}H${x(number + 1)}`).join("");
    return own.length > 0 && [
      svg("path", {class: `held ${phase}`, d: `M${x(own[0])} ${height}${outline}V${height}z`}),
      svg("text", {x: x((own[0] + own.at(-1) + 1) / 2), y: height + 20, "text-anchor": "middle"}, phase),
    ];
  });
  const chart = svg("svg", {viewBox: `0 0 ${width + 10} ${height + 30}`, style: "max-height: 62vh; margin: 0"},
    ticks.map(amount => [svg("path", {class: "rule", d: `M${left} ${y(amount)}H${width}`}),
                         svg("text", {class: "note", x: left - 8, y: y(amount) + 3, "text-anchor": "end"}, bytes(amount))]),
    areas,
    data.steps.map((step, number) => svg("rect", {
      class: "column", x: x(number), y: top, width: x(1) - left, height: height - top, onclick: () => showStep(number),
      onmouseenter: () => pointed.replaceChildren(describe(step, number)),
    })));
  const stages = Object.entries(data.report.stage_seconds).map(([stage, seconds]) => `${stage} ${seconds.toFixed(2)} s`);
  document.getElementById("memory").append(html("div", {class: "scroller padded"},
    html("h3", {}, "What the arena holds, at the example sizes"),
    data.steps.length ? [html("p", {}, "The peak: ", link(describe(data.steps[highest], highest), () => showStep(highest))), chart, pointed]
                      : faint("A graph that is only emitted has no memory plan."),
    html("h3", {}, "Compile time"), html("p", {}, stages.join(" · "))));
}

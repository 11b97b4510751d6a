// Each scope comes laid out with its groups closed. Opening one stretches the plane around it, which
// keeps the order of everything and so needs no new layout.
const PADDING = 12;
const LID = 26;

// Maps a coordinate along one axis. `demands` are the [start, end, length needed] of open groups.
function stretching(demands) {
  const cuts = [...new Set(demands.flatMap(([start, end]) => [start, end]))].sort((a, b) => a - b);
  const pieces = cuts.slice(1).map((end, i) => {
    const over = demands.filter(([from, to]) => from <= cuts[i] && end <= to);
    return [cuts[i], end, Math.max(1, ...over.map(([from, to, needed]) => needed / (to - from)))];
  });
  return x => pieces.reduce((sum, [start, end, factor]) =>
    sum + (Math.min(Math.max(x, start), end) - start) * (factor - 1), x);
}

const clipped = text => (text.length > 34 ? `${text.slice(0, 33)}…` : text);

class Diagram {
  constructor(phase) {
    this.root = data.roots[phase];
    this.open = new Set();
    this.zoom = 1;
    this.scroller = html("div", {class: "scroller"});
    const tool = (text, title, onclick) => html("button", {title, onclick}, text);
    const count = data.nodes.filter(node => node.phase === phase).length;
    this.element = pane({id: phase}, [phase === "forward" ? "Forward " : "Backward ", faint(counted(count, "node"))], [
      tool("−", "Zoom out", () => this.zoomBy(1 / 1.3)),
      tool("+", "Zoom in", () => this.zoomBy(1.3)),
      tool("Fit", "Fit the width", () => this.zoomBy(Math.min(1, this.scroller.clientWidth / this.width) / this.zoom)),
      tool("Collapse", "Close the groups", () => { this.openOutline(); this.draw(); this.centre(); }),
    ], this.scroller);
    this.openOutline();
  }

  // Opens the wrappers that hold most of the model, down to its layers.
  openOutline() {
    const count = scope => data.scopes[scope].boxes.reduce((sum, box) => sum + ("scope" in box ? count(box.scope) : 1), 0);
    this.open.clear();
    for (let box = {scope: this.root}; box;) {
      const whole = count(box.scope);
      this.open.add(box.scope);
      box = data.scopes[box.scope].boxes.find(inner => "scope" in inner && count(inner.scope) > 0.6 * whole);
    }
  }

  zoomBy(factor) {
    const {scrollLeft, scrollTop, clientWidth, clientHeight} = this.scroller;
    this.zoom *= factor;
    this.draw();
    this.scroller.scrollTo((scrollLeft + clientWidth / 2) * factor - clientWidth / 2,
                           (scrollTop + clientHeight / 2) * factor - clientHeight / 2);
  }

  centre() {
    this.zoom = Math.max(0.7, Math.min(1, this.scroller.clientWidth / this.width));
    this.draw();
    this.scroller.scrollTo((this.scroller.scrollWidth - this.scroller.clientWidth) / 2, 0);
  }

  // The group's title stays where it is on the screen.
  toggle(scope) {
    const place = () => this.scroller.querySelector(`[data-scope="${scope}"]`).getBoundingClientRect();
    const before = place();
    if (!this.open.delete(scope)) this.open.add(scope);
    this.draw();
    const after = place();
    this.scroller.scrollBy((after.left + after.right - before.left - before.right) / 2, after.top - before.top);
  }

  reveal(node) {
    for (const scope of scopesAround[node]) this.open.add(scope);
    this.draw();
    this.scroller.querySelector(`[data-node="${node}"]`).scrollIntoView({block: "center", inline: "center"});
  }

  draw() {
    const {size, element} = this.drawScope(this.root);
    const [width, height] = size.map(length => length + 4 * PADDING);
    const head = svg("marker", {id: "head", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7,
                                markerUnits: "userSpaceOnUse", orient: "auto"}, svg("path", {d: "M0 0L8 4L0 8z"}));
    const {scrollLeft, scrollTop} = this.scroller;
    this.width = width;
    this.scroller.replaceChildren(svg("svg", {
      viewBox: `${-2 * PADDING} ${-2 * PADDING} ${width} ${height}`, width: width * this.zoom, height: height * this.zoom,
    }, head, element));
    this.scroller.scrollTo(scrollLeft, scrollTop);
  }

  drawScope(index) {
    const scope = data.scopes[index];
    const boxes = scope.boxes.map(box => {
      const inner = this.open.has(box.scope) && this.drawScope(box.scope);
      const titleWidth = 7.3 * (clipped(box.title).length + 3) + 6.1 * clipped(box.note).length;
      const drawn = inner ? [Math.max(inner.size[0], titleWidth) + 2 * PADDING, inner.size[1] + LID + 2 * PADDING] : box.size;
      return {...box, inner, drawn};
    });
    const span = (box, axis) => [box.at[axis] - box.size[axis] / 2, box.at[axis] + box.size[axis] / 2];
    const stretches = [0, 1].map(axis =>
      stretching(boxes.filter(box => box.inner).map(box => [...span(box, axis), box.drawn[axis]])));
    const moved = point => point.map((x, axis) => stretches[axis](x));
    for (const box of boxes) {
      box.centre = stretches.map((stretch, axis) => span(box, axis).map(stretch).reduce((a, b) => a + b) / 2);
    }
    const onBorder = (point, box) =>
      point.map((x, axis) => box.centre[axis] + Math.max(-0.5, Math.min(0.5, (x - box.at[axis]) / box.size[axis])) * box.drawn[axis]);
    const arrows = scope.arrows.filter(({curve}) => curve.length).map(({from, to, curve}) => {
      const [start, end] = [onBorder(curve[0], boxes[from]), onBorder(curve.at(-1), boxes[to])];
      // A short arrow has nothing to go around, and stretching its handles would only bend it.
      const handles = curve.length > 4 ? curve.slice(1, -1).map(moved)
                                       : [1 / 3, 2 / 3].map(share => start.map((x, axis) => x + (end[axis] - x) * share));
      const points = [start, ...handles, end];
      const isLit = [from, to].some(end => boxes[end].node === state.selected);
      return svg("path", {class: `arrow${isLit ? " lit" : ""}`, d: `M${points[0]}C${points.slice(1).join(" ")}`});
    });
    return {size: moved(scope.size), element: svg("g", {}, arrows, boxes.map(box => this.drawBox(box)))};
  }

  drawBox(box) {
    const [width, height] = box.drawn;
    const place = {transform: `translate(${box.centre[0] - width / 2} ${box.centre[1] - height / 2})`};
    const shape = (kind, more) => svg("rect", {class: kind, width, height, rx: 6, ...more});
    const toggles = {"data-scope": box.scope, onclick: () => this.toggle(box.scope)};
    if (box.inner) {
      return svg("g", place, shape("frame"), shape("box lid", {...toggles, height: LID}),
        svg("text", {x: 8, y: 17}, `▾ ${clipped(box.title)} `, svg("tspan", {"font-size": 10, opacity: 0.65}, clipped(box.note))),
        svg("g", {transform: `translate(${(width - box.inner.size[0]) / 2} ${LID + PADDING})`}, box.inner.element));
    }
    const isGroup = "scope" in box;
    const isMatch = isGroup ? state.matchingScopes.has(box.scope) : state.matches.has(box.node);
    const mark = !isGroup && box.node === state.selected ? " selected" : isMatch ? " match" : "";
    const centred = (y, kind, text) => svg("text", {class: kind, x: width / 2, y, "text-anchor": "middle"}, clipped(text));
    return svg("g", place,
      isGroup ? shape(`box group${mark}`, toggles)
              : shape(`box ${data.nodes[box.node].kind}${mark}`, {"data-node": box.node, onclick: () => select(box.node)}),
      centred(16, "title", isGroup ? `▸ ${box.title}` : box.title), centred(30, "note", box.note),
      savedNodes.has(box.node) && svg("circle", {class: "is-saved", cx: width - 2, cy: 2, r: 4.5}));
  }
}

// Every text from the model goes into the page as a text node, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) {
    if (child || child === 0) element.append(child);
  }
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const faint = text => html("span", {class: "faint"}, text);
const link = (text, onclick) => html("button", {class: "link mono", onclick}, text);

function pane(attributes, title, tools, body) {
  return html("div", {class: "pane", ...attributes}, html("div", {class: "bar"}, html("h2", {}, title), tools), body);
}

// Two lines, each with a left and a right part.
function row(first, second, onclick) {
  const line = (tag, [left, right]) => html("span", {}, html(tag, {}, left), html("small", {class: "faint"}, right));
  const lower = second && line("small", second);
  lower?.classList.add("faint");
  return html("button", {class: "row", onclick}, line("span", first), lower);
}

function markCurrent(element) {
  element.parentElement.querySelector(".current")?.classList.remove("current");
  element.classList.add("current");
}

function scaled(amount, unit) {
  const step = Math.min(Math.floor(Math.log10(Math.max(amount, 1)) / 3), 4);
  return `${+(amount / 1000 ** step).toFixed(1)} ${["", "k", "M", "G", "T"][step]}${unit}`;
}

const bytes = amount => scaled(amount, "B");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const nameOf = node => node.results[0]?.name ?? node.op;
const withoutStrides = type => type.replace(/[{+].*/, "");

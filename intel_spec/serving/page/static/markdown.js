// The Markdown that models write, as DOM nodes that keep the colours of their guesses.
// Whatever it does not know stays text: HTML, entities, formulas, and links of other schemes.

import { Marked, element } from "./marked.js";

const MAX_DEPTH = 12; // a model that repeats itself can open quotes or lists without end
const FENCE = /^([ \t]*)(`{3,}(?!.*`)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})[ \t]+/;
const RULE = /^ {0,3}([-*_])(?:[ \t]*\1){2,}[ \t]*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^([ \t]*)(?:[-*+]|(\d{1,3})[.)])(?: {1,3}(?=\S)|[ \t])/;
const INDENTED = /^(?: {4}|\t)/;
const ALIGNMENT = /^:?-+:?$/;

export function render(source) {
  return blocks(source.split(/\r?\n/g), 0);
}

// Each reader takes its block's lines off the front of `lines`, or takes none and gives nothing.
function blocks(lines, depth) {
  const readers = depth < MAX_DEPTH ? [fenced, rule, list, indented, heading, quote, table] : [];
  const nodes = [];
  while (lines.length) {
    if (isBlank(lines[0])) {
      lines.shift();
      continue;
    }
    const node = readers.reduce((found, read) => found ?? read(lines, depth + 1), null);
    nodes.push(node ?? paragraph(lines));
  }
  return nodes;
}

function fenced(lines) {
  const [, indent, fence, language] = FENCE.exec(lines[0].text) ?? [];
  if (!fence) return null;
  lines.shift();
  const closing = new RegExp(`^[ \\t]{0,${indent.length + 3}}${fence}+\\s*$`);
  const body = takeWhile(lines, (line) => !closing.test(line.text));
  lines.shift();
  return code(body.map((line) => dedent(line, indent.length)), language);
}

function indented(lines) {
  if (!INDENTED.test(lines[0].text)) return null;
  const body = takeWhile(lines, (line) => isBlank(line) || INDENTED.test(line.text));
  while (isBlank(body.at(-1))) body.pop();
  return code(body.map((line) => dedent(line, line.text[0] === "\t" ? 1 : 4)), "");
}

function code(lines, language) {
  const button = element("button", ["Copy"], { class: "copy-code quiet", type: "button", "aria-label": "Copy code" });
  const bar = element("div", [element("span", [language]), button], { class: "code-bar" });
  const body = element("pre", [element("code", Marked.ofLines(lines).nodes())]);
  return element("div", [bar, body], { class: "code" });
}

function rule(lines) {
  if (!RULE.test(lines[0].text)) return null;
  lines.shift();
  return element("hr");
}

function heading(lines) {
  const [opening, level] = HEADING.exec(lines[0].text) ?? [];
  return level && element(`h${level.length}`, inline(lines.shift().slice(opening.length).trim()), { dir: "auto" });
}

function quote(lines, depth) {
  const body = takeWhile(lines, (line) => QUOTE.test(line.text));
  if (!body.length) return null;
  return element("blockquote", blocks(body.map((line) => line.slice(QUOTE.exec(line.text)[0].length)), depth));
}

// Models indent loosely, so an item owns whatever is indented further than its marker.
// It keeps the number that the model gave it.
function list(lines, depth) {
  const first = itemAt(lines[0]);
  if (!first) return null;
  const isOrdered = Boolean(first[2]);
  const items = [];
  for (let item = first; item && Boolean(item[2]) === isOrdered; item = lines[0] && itemAt(lines[0])) {
    const [marker, indent, number] = item;
    const head = lines.shift().slice(marker.length);
    const rest = takeWhile(lines, (line) => isBlank(line) || indentOf(line) > indent.length);
    const body = [head, ...rest.map((line) => dedent(line, marker.length))];
    items.push(element("li", blocks(body, depth), number && { value: number }));
  }
  return element(isOrdered ? "ol" : "ul", items);
}

function itemAt(line) {
  return RULE.test(line.text) ? null : ITEM.exec(line.text);
}

function table(lines) {
  if (!startsTable(lines)) return null;
  const [head, alignments, ...body] = takeWhile(lines, (line) => line.text.includes("|")).map(cellsOf);
  const sides = alignments.map(({ text }) => (!text.endsWith(":") ? "left" : text[0] === ":" ? "center" : "right"));
  const row = (tag, cells) =>
    element("tr", cells.map((cell, n) => element(tag, inline(cell), { class: sides[n] ?? "left" })));
  const rows = [row("th", head), ...body.map((cells) => row("td", cells))];
  return element("div", [element("table", rows)], { class: "table" });
}

function startsTable([head, second]) {
  if (!head.text.includes("|") || !second?.text.includes("|")) return false;
  const cells = cellsOf(second);
  return cells.length > 0 && cells.every((cell) => ALIGNMENT.test(cell.text));
}

function cellsOf(line) {
  const cells = line.split(/(?<!\\)\|/g).map((cell) => cell.trim().without(/\\(?=\|)/g));
  return cells.slice(cells[0].text ? 0 : 1, cells.at(-1).text ? undefined : -1);
}

function paragraph(lines) {
  const opens = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line.text));
  const body = [lines.shift(), ...takeWhile(lines, (line) => !(isBlank(line) || opens(line) || startsTable(lines)))];
  return element("p", inline(Marked.ofLines(body).trim()), { dir: "auto" });
}

function takeWhile(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines[0])) taken.push(lines.shift());
  return taken;
}

const isBlank = (line) => !line.text.trim();
const indentOf = (line) => /^[ \t]*/.exec(line.text)[0].length;
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));

// The bounds keep a mark that is never closed from costing a search of all that follows it.
// 2*3*4, snake_case and __init__ are not emphasis, and \( and \[ open formulas.
const within = (other) => `(?=\\S)(?:\`[^\`]{0,500}\`|\\\\[^]|${other}){1,1000}?(?<=\\S)`;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!"#$%&'*+\-./:<=>?@\\^_`|~])/.source,
    /(?<!`)(?<ticks>`+)(?!`)(?<code>[^]{1,1000}?)(?<!`)\k<ticks>(?!`)/.source,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\))+)(?: "[^"]*")?\)/.source,
    /<(?<bracketed>https?:\/\/[^\s<>]+)>/.source,
    /(?<bare>\bhttps?:\/\/(?:[^\s<>()[\]`*"\u3000-\u303f\uff00-\uffef]|\([^\s()]*\))+(?<![.,;:!?'_~]))/.source,
    `\\*\\*(?<strong>${within("[^`\\\\]")})\\*\\*(?!\\*)`,
    `(?<![\\w*)])\\*(?!\\*)(?<em>${within("\\*\\*|[^*`\\\\]")})\\*(?![\\w*])`,
    `(?<!\\w)_(?<underscored>${within("[^_`\\\\]")})_(?!\\w)`,
    `~~(?<del>${within("[^~`\\\\]")})~~`,
  ].join("|"),
  "dg",
);

function inline(source, depth = 0) {
  if (depth > MAX_DEPTH) return source.nodes();
  const parts = [];
  let start = 0;
  for (const found of source.text.matchAll(INLINE)) {
    parts.push(source.slice(start, found.index).nodes(), span(source, found, depth + 1));
    start = found.index + found[0].length;
  }
  return [...parts.flat(), ...source.slice(start).nodes()];
}

function span(source, { groups, indices }, depth) {
  const part = (name) => source.slice(...indices.groups[name]);
  const kind = Object.keys(groups).find((name) => name !== "ticks" && groups[name] !== undefined);
  switch (kind) {
    case "escaped":
      return part(kind).nodes();
    case "code":
      return element("code", part(kind).nodes());
    case "label": // an image too, since loading it would tell its host what the model has read
      if (!groups.label) return link(part("target").nodes(), groups.target);
      return link(groups.label.includes("://") ? part(kind).nodes() : inline(part(kind), depth), groups.target);
    case "bracketed":
    case "bare":
      return link(part(kind).nodes(), groups[kind]);
    default:
      return element(kind === "underscored" ? "em" : kind, inline(part(kind), depth));
  }
}

function link(children, href) {
  return element("a", children, { href, title: href, target: "_blank", rel: "noreferrer" });
}

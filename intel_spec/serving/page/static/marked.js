// Text that remembers, through every cut and join, who guessed each of its characters.

const UNGUESSED = " ";
const MARKS = { model: "m", both: "b" }; // any other origin is a kind of lookup
const CLASSES = { m: "by-model", b: "by-both", l: "by-lookup" };

export class Marked {
  // `marks` has one character for each of `text`.
  constructor({ text = "", marks = UNGUESSED.repeat(text.length) } = {}) {
    this.text = text;
    this.marks = marks;
  }

  // A line's end takes the mark before it, so that a guess of several lines stays in one piece.
  static ofLines(lines) {
    return new Marked({
      text: lines.map((line) => line.text).join("\n"),
      marks: lines.map((line, n) => (n ? lines[n - 1].marks.at(-1) ?? UNGUESSED : "") + line.marks).join(""),
    });
  }

  append(text, origin) {
    this.text += text;
    this.marks += (origin ? MARKS[origin] ?? "l" : UNGUESSED).repeat(text.length);
  }

  slice(start, end) {
    return new Marked({ text: this.text.slice(start, end), marks: this.marks.slice(start, end) });
  }

  trim() {
    return this.slice(this.text.length - this.text.trimStart().length, this.text.trimEnd().length);
  }

  // `separator` is a pattern with the flag g.
  split(separator) {
    const parts = [];
    let start = 0;
    for (const found of this.text.matchAll(separator)) {
      parts.push(this.slice(start, found.index));
      start = found.index + found[0].length;
    }
    return [...parts, this.slice(start)];
  }

  without(pattern) {
    return this.split(pattern).reduce((a, b) => new Marked({ text: a.text + b.text, marks: a.marks + b.marks }));
  }

  nodes() {
    return Array.from(this.marks.matchAll(/ +|m+|b+|l+/g), ({ 0: run, index }) => {
      const text = this.text.slice(index, index + run.length);
      return run[0] === UNGUESSED ? text : element("span", [text], { class: CLASSES[run[0]] });
    });
  }
}

// A child that is a string becomes a text node, and is never read as markup.
export function element(tag, children = [], attributes = {}) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) node.append(child);
  return node;
}

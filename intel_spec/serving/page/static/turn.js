// A question with its answer: what is known of it, and how it is shown.

import { render } from "./markdown.js";
import { Marked } from "./marked.js";

const ENDINGS = { stopped: "Stopped", length: "Cut off at the end of the context" };

export class Turn {
  // It takes a question alone, or all that `toJSON` has given.
  constructor({ question, reasoning, answer, figures = null, ending = null, error = "" }) {
    Object.assign(this, { question, figures, ending, error });
    this.reasoning = new Marked(reasoning);
    this.answer = new Marked(answer);
    this.node = document.getElementById("turn").content.firstElementChild.cloneNode(true);
    this.#part("question").textContent = question;
    this.#part("thought").addEventListener("toggle", () => this.show());
    this.#part("copy-answer").addEventListener("click", (event) => copy(this.answer.text.trim(), event.target));
    this.node.addEventListener("click", ({ target }) => {
      if (target.matches(".copy-code")) copy(target.closest(".code").querySelector("code").textContent, target);
    });
    this.show();
  }

  // One that is still running when the page is left has been stopped by that.
  toJSON() {
    return { ...this, node: undefined, ending: this.ending ?? "stopped" };
  }

  // One that failed before any answer is left out, since its question may be what the server refuses.
  get messages() {
    if (this.error && !this.answer.text) return [];
    const reply = { role: "assistant", content: this.answer.text, reasoning_content: this.reasoning.text || null };
    return [{ role: "user", content: this.question }, ...(this.ending ? [reply] : [])];
  }

  add({ choices: [choice], guesses }) {
    this.reasoning.append(choice.delta.reasoning_content ?? "", guesses.origin);
    this.answer.append(choice.delta.content ?? "", guesses.origin);
    this.figures = guesses;
    this.ending = choice.finish_reason;
  }

  show() {
    const isThinking = !this.ending && !this.answer.text;
    this.node.setAttribute("aria-busy", !this.ending);
    this.#part("thought").hidden = !this.reasoning.text.trim();
    this.#part("thought").firstElementChild.textContent = isThinking ? "Thinking…" : "Reasoning";
    if (this.#part("thought").open) patch(this.#part("reasoning"), render(this.reasoning));
    patch(this.#part("answer"), render(this.answer));
    this.#part("error").hidden = !this.error;
    this.#part("error").textContent = this.error;
    this.#part("copy-answer").hidden = !this.answer.text;
    this.#part("figures").textContent = this.#summary();
  }

  #summary() {
    if (!this.figures) return this.ending ? ENDINGS[this.ending] ?? "" : "Reading…";
    const { new_tokens: count, accepted_tokens: guessed, tokens_per_second: speed } = this.figures;
    const parts = [
      ENDINGS[this.ending],
      speed && `${speed.toFixed(1)} tokens/s`,
      count && `${guessed} of ${count} tokens guessed`,
      count && `first after ${this.figures.first_token_seconds.toFixed(2)} s`,
    ];
    return parts.filter(Boolean).join(" · ");
  }

  #part(name) {
    return this.node.querySelector(`.${name}`);
  }
}

// Changes only what differs, so that a selection, the focus and a click outlast the next token.
function patch(parent, nodes) {
  const old = [...parent.childNodes];
  nodes.forEach((node, n) => {
    if (!old[n]) parent.append(node);
    else if (old[n].isEqualNode(node)) return;
    else if (old[n] instanceof Text && node instanceof Text && node.data.startsWith(old[n].data)) {
      old[n].appendData(node.data.slice(old[n].length));
    } else if (!old[n].cloneNode().isEqualNode(node.cloneNode())) old[n].replaceWith(node);
    else if (node.nodeName !== "BUTTON") patch(old[n], [...node.childNodes]); // a button may say "Copied"
  });
  for (const extra of old.slice(nodes.length)) extra.remove();
}

async function copy(text, button) {
  const isCopied = navigator.clipboard
    ? await navigator.clipboard.writeText(text).then(() => true, () => false)
    : copyWithoutClipboard(text, button);
  button.textContent = isCopied ? "Copied" : "The browser refused";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

// Over plain HTTP, a page from another machine gets no navigator.clipboard.
function copyWithoutClipboard(text, button) {
  const field = Object.assign(document.createElement("textarea"), { value: text, readOnly: true });
  Object.assign(field.style, { position: "fixed", top: 0, opacity: 0 });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  button.focus({ preventScroll: true });
  return isCopied;
}

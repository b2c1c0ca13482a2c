// The page's controls, and the one answer that may be running.

import { KeyError, chat, modelName } from "./api.js";
import { Turn } from "./turn.js";

// The browser may share its cores with the model, so drawing gets a small part of the time.
const LEAST_PAUSE_MS = 50;
const PAUSE_PER_DRAWING = 20;
const STORE = `intel-spec ${location.pathname}`;

const byId = (id) => document.getElementById(id);
const [message, system, colours, scroller] = ["message", "system", "colours", "scroller"].map(byId);
const turns = [];
let key = "";
let running = null; // the AbortController of the answer

async function ask(question) {
  const turn = add(new Turn({ question }));
  scroller.scrollTop = scroller.scrollHeight;
  const prompt = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  const messages = [...prompt, ...turns.flatMap((each) => each.messages)];
  const { signal } = setRunning(new AbortController());
  let timer = null;
  let pause = LEAST_PAUSE_MS;
  const draw = () => {
    const started = performance.now();
    show(turn);
    pause = Math.max(LEAST_PAUSE_MS, PAUSE_PER_DRAWING * (performance.now() - started));
    timer = null;
  };
  try {
    await withKey(async () => {
      for await (const chunk of chat(messages, key, signal)) {
        turn.add(chunk);
        showName(chunk.model);
        timer ??= setTimeout(draw, pause);
      }
    });
  } catch (error) {
    turn.ending ??= signal.aborted ? "stopped" : "failed";
    if (turn.ending === "failed") turn.error = error.message;
  }
  clearTimeout(timer);
  show(turn);
  setRunning(null);
  save();
}

function add(turn) {
  turn.node.querySelector(".retry").addEventListener("click", () => {
    if (running) return;
    turns.pop().node.remove();
    ask(turn.question);
    byId("send").focus(); // Retry is gone, and this is Stop
  });
  turns.push(turn);
  byId("turns").append(turn.node);
  return turn;
}

// The view follows the answer, unless the reader has scrolled up.
function show(turn) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  turn.show();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function showName(name) {
  if (byId("model").textContent !== name) document.title = byId("model").textContent = name;
}

function setRunning(controller) {
  byId("send").textContent = controller ? "Stop" : "Send";
  return (running = controller);
}

// Asks for the key until the server takes it, or the user declines.
async function withKey(work) {
  for (;;) {
    try {
      return await work();
    } catch (error) {
      if (!(error instanceof KeyError)) throw error;
      if (!(await askForKey())) throw new Error("This server needs its API key. Retry to enter it.");
    }
  }
}

async function askForKey() {
  const dialog = byId("key-dialog");
  byId("key-refused").hidden = !key;
  dialog.returnValue = byId("key").value = "";
  if (!dialog.open) dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  key = dialog.returnValue && byId("key").value.trim();
  return Boolean(key);
}

function send() {
  if (running || !message.value.trim()) return;
  ask(message.value);
  message.value = "";
  fitMessage();
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

// The tab keeps the chat through a reload. Where storage is off or full, the page works without it.
function save() {
  try {
    sessionStorage.setItem(STORE, JSON.stringify({ key, turns, system: system.value, colours: colours.checked }));
  } catch (error) {
    console.warn("The chat will not outlast a reload.", error);
  }
}

function restore() {
  try {
    const saved = JSON.parse(sessionStorage.getItem(STORE));
    if (!saved) return;
    ({ key, system: system.value, colours: colours.checked } = saved);
    for (const each of saved.turns) add(new Turn(each));
  } catch (error) {
    console.warn("The chat cannot be restored.", error);
  }
}

const showColours = () => document.body.classList.toggle("plain", !colours.checked);
// Safari ends a composition before the key that ends it, which then has only this code.
const isComposing = (event) => event.isComposing || event.keyCode === 229;

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});
message.addEventListener("keydown", (event) => {
  const isTouch = matchMedia("(pointer: coarse)").matches; // a phone's Enter starts a new line
  if (event.key !== "Enter" || event.shiftKey || isComposing(event) || (isTouch && !event.ctrlKey)) return;
  event.preventDefault();
  send();
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !isComposing(event) && !byId("key-dialog").open) running?.abort();
});
byId("new").addEventListener("click", () => {
  running?.abort();
  for (const turn of turns.splice(0)) turn.node.remove();
  save();
  message.focus();
});
message.addEventListener("input", fitMessage);
colours.addEventListener("change", showColours);
addEventListener("pagehide", save);

restore();
showColours();
byId("system-fold").open = Boolean(system.value);
scroller.scrollTop = scroller.scrollHeight;
// If this fails, the first question meets the same error, and shows it.
withKey(() => modelName(key)).then(showName, console.warn);

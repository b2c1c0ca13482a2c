// The server's routes. Each address is relative, so that a proxy may put a prefix before it.

export class KeyError extends Error {}

const UNREACHABLE = "The server cannot be reached. Check that it is running, and retry.";
const BROKEN_OFF = "The server went away before the answer ended. Check that it is running, and retry.";

export async function modelName(key) {
  const response = await call("v1/models", key);
  return (await response.json()).data[0].id;
}

// Yields each chunk of the answer.
export async function* chat(messages, key, signal) {
  const body = JSON.stringify({ messages, stream: true, stream_options: { include_guesses: true } });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(BROKEN_OFF);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// The key does not go into Authorization, which a proxy may need for a login of its own.
async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { ...options, headers }).catch(() => null);
  if (!response) throw new Error(UNREACHABLE);
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's errors need not be JSON
  const message = body?.error?.message ?? `The server answered with the status ${response.status}. Retry shortly.`;
  throw response.status === 401 ? new KeyError(message) : new Error(message);
}

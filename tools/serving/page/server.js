// The page's calls of the server.

const NO_ROOM = { room: -1, context: Infinity };

// An error that the server has answered with. Any other means that the connection has failed.
class Refusal extends Error {
  constructor(status, { message, code } = {}) {
    super(message ?? `status ${status}`);
    Object.assign(this, { status, isTooLong: code === "context_length_exceeded" || status === 413 });
  }
}

class Server {
  constructor(key) {
    this.key = key;  // It returns the API key that is entered now.
  }

  async post(route, body, signal) {
    const key = this.key();
    if (/[^!-~]/.test(key)) throw new Refusal(401);  // No header could carry it.
    const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
    // Half of an emoji is not valid Unicode, and the server would refuse this chat for ever.
    const json = JSON.stringify(body, (_, value) => value?.toWellFormed?.() ?? value);
    // The server would hang up during such an upload, and the browser would hide the reason.
    if (json.length > IMAGE_LIMITS?.body) throw new Refusal(413, { message: `the message is larger than ${mebibytes(IMAGE_LIMITS.body)}` });
    const response = await fetch(route, { method: "POST", headers, body: json, signal });
    if (response.ok) return response;
    throw new Refusal(response.status, (await response.json().catch(() => null))?.error);
  }

  async blocksOf(text) {
    return (await (await this.post("page/markdown", { text })).json()).blocks;
  }

  // Returns how many tokens the messages leave for an answer, and the size of the context.
  async roomAfter(messages, signal) {
    const images = messages.flatMap(({ content }) => content).filter((part) => part.image_url);
    if (images.length > IMAGE_LIMITS?.count) return NO_ROOM;
    try {
      const { count, max_model_len } = await (await this.post("tokenize", { messages }, signal)).json();
      return { room: max_model_len - count, context: max_model_len };
    } catch (error) {
      if (!error.isTooLong) throw error;
      return NO_ROOM;
    }
  }

  // Yields the choice in each of a stream's chunks.
  async *answer(request, signal) {
    const streamed = { ...request, stream: true, stream_options: { include_drafting: true }, split_reasoning: true };
    const response = await this.post("v1/chat/completions", streamed, signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", read; !(read = await reader.read()).done;) {
      const events = (rest + read.value).split("\n\n");
      rest = events.pop();
      for (const data of events.map((event) => event.replace(/^data: /, ""))) {
        if (data === "[DONE]") return;
        const chunk = JSON.parse(data);
        if (chunk.error) throw new Refusal(500, chunk.error);
        yield* chunk.choices;
      }
    }
    throw new Error("the stream has no end");
  }
}

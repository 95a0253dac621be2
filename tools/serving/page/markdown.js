// Keeps the blocks of one answer's Markdown up to date, as the server parses them.

const OPEN_BLOCKS = 2;  // More text can still change this many of the last blocks.
const PAUSE = 4;  // It waits this many times as long as a parse took, so the model keeps its speed.

class Markdown {
  blocks = [];
  parsed = "";  // The text that the blocks stand for.
  wanted = "";
  isBusy = false;
  hasFailed = false;

  constructor(server, changed) {
    Object.assign(this, { server, changed });
  }

  // Returns the blocks so far, or null if the text must be shown plain.
  of(text) {
    if (text !== this.wanted) Object.assign(this, { wanted: text, hasFailed: false });
    if (!this.isBusy && !this.hasFailed && text !== this.parsed) this.parse();
    return this.hasFailed ? null : this.blocks;
  }

  async parse() {
    const text = this.wanted, began = performance.now();
    const kept = text.startsWith(this.parsed) ? Math.max(this.blocks.length - OPEN_BLOCKS, 0) : 0;
    const start = kept && this.blocks[kept].start;
    this.isBusy = true;
    try {
      const blocks = await this.server.blocksOf([...text].slice(start).join(""));
      const placed = blocks.map((block) => ({ block, base: start, start: start + block.at }));
      Object.assign(this, { blocks: [...this.blocks.slice(0, kept), ...placed], parsed: text });
    } catch {
      this.hasFailed = true;
    }
    this.changed();
    setTimeout(() => {
      this.isBusy = false;
      this.changed();
    }, Math.min(PAUSE * (performance.now() - began), 500));
  }
}

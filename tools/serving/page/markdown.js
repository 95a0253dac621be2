// The Markdown that chat models write, built as DOM nodes, so no text is ever parsed as HTML.
// Each piece of text keeps its offset in the answer, and `write` colours it by that.
"use strict";

const MAX_NESTING = 8;
const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-|: ]+$/;
// The spans are bounded, or a long line of stars would take quadratic time.
const INLINE = new RegExp([
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<ticks>`{1,3})(?<code>.{1,500}?)\k<ticks>/,
  /\*\*(?<strong>\S.{0,500}?)\*\*(?!\*)/,
  /~~(?<del>\S.{0,500}?)~~/,
  /(?<![\w*])(?<star>[*_])(?<em>[^\s*_].{0,500}?)(?<!\s)\k<star>(?![\w*])/,
  /!?\[(?<a>[^\]\n]{1,500})\]\((?<url>https?:\/\/[^\s)]{1,2000})\)/,
].map((part) => part.source).join("|"), "gd");

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function renderMarkdown(parent, source, write) {
  const cut = (line, count) => ({ text: line.text.slice(count), at: line.at + count });
  const indent = (line) => line.text.search(/\S|$/);

  function inline(into, { text, at }, depth = 0) {
    let done = 0;
    for (const found of depth < MAX_NESTING ? text.matchAll(INLINE) : []) {
      write(into, text.slice(done, found.index), at + done);
      done = found.index + found[0].length;
      const kind = ["escaped", "code", "strong", "del", "em", "a"].find((name) => found.groups[name]);
      const inner = { text: found.groups[kind], at: at + found.indices.groups[kind][0] };
      const link = { href: found.groups.url, target: "_blank", rel: "noopener noreferrer" };
      const node = kind === "escaped" ? into : add(into, kind, kind === "a" ? link : {});
      if (kind === "escaped" || kind === "code") write(node, inner.text, inner.at);
      else inline(node, inner, depth + 1);
    }
    write(into, text.slice(done), at + done);
  }

  function row(table, line, tag) {
    const cells = add(table, "tr");
    for (const cell of line.text.trimEnd().matchAll(/(?:\\\||[^|])+/g)) {
      if (cell.index || cell[0].trim()) inline(add(cells, tag), { text: cell[0], at: line.at + cell.index });
    }
  }

  function blocks(into, lines, depth) {
    let next = 0, list = null;
    const takeWhile = (test) => {
      const first = next;
      while (next < lines.length && test(lines[next])) next++;
      return lines.slice(first, next);
    };
    const startsTable = (i) => lines[i].text.includes("|") && TABLE_RULE.test(lines[i + 1]?.text);
    const mayNest = depth < MAX_NESTING;

    while (next < lines.length) {
      const line = lines[next++];
      let found;
      if (!line.text.trim()) continue;
      if ((found = FENCE.exec(line.text))) {
        const code = add(add(into, "pre"), "code");
        for (const own of takeWhile((l) => !l.text.trim().startsWith(found[1]))) write(code, `${own.text}\n`, own.at);
        next++;
      } else if ((found = HEADING.exec(line.text))) {
        inline(add(into, `h${found[1].length}`), cut(line, found[0].length));
      } else if (RULE.test(line.text)) {
        add(into, "hr");
      } else if (mayNest && QUOTE.test(line.text)) {
        const quoted = [line, ...takeWhile((l) => QUOTE.test(l.text))];
        blocks(add(into, "blockquote"), quoted.map((l) => cut(l, QUOTE.exec(l.text)[0].length)), depth + 1);
      } else if (mayNest && (found = ITEM.exec(line.text))) {
        const tag = found[2] ? "ol" : "ul", width = found[0].length;
        if (list !== into.lastChild || list?.localName !== tag) list = add(into, tag, found[2] ? { start: found[2] } : {});
        const rest = takeWhile((l) => !l.text.trim() || indent(l) > found[1].length);
        blocks(add(list, "li"), [cut(line, width), ...rest.map((l) => cut(l, Math.min(width, indent(l))))], depth + 1);
      } else if (startsTable(next - 1)) {
        const table = add(into, "table");
        row(table, line, "th");
        next++;
        for (const own of takeWhile((l) => l.text.includes("|"))) row(table, own, "td");
      } else {
        const paragraph = add(into, "p");
        const goesOn = (l) => l.text.trim() && !startsTable(next) && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(l.text));
        inline(paragraph, line);
        for (const own of takeWhile(goesOn)) {
          paragraph.append("\n");
          inline(paragraph, own);
        }
      }
    }
  }

  let at = 0;
  const lines = source.split("\n").map((text) => {
    const line = { text: text.replace(/\r$/, ""), at };
    at += text.length + 1;
    return line;
  });
  blocks(parent, lines, 0);
}

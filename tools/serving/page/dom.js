// Draws a description of elements. Text only ever becomes text nodes, so it cannot run as markup.

// A child is an element or a string. A false one keeps its place, so that its neighbours keep theirs.
const element = (tag, attributes, ...children) => ({ tag, attributes, children });

// Changes only what differs, so that a selection, the focus and a scrolled block stay as they are.
function patch(parent, children) {
  children.forEach((child, index) => {
    let node = parent.childNodes[index];
    if (!node || node.localName !== child?.tag) {
      const fresh = child?.tag ? document.createElement(child.tag) : new Text();
      node ? node.replaceWith(fresh) : parent.append(fresh);
      node = fresh;
    }
    child?.tag ? patchElement(node, child) : patchText(node, child || "");
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function patchElement(node, description) {
  if (node.drawn === description) return;
  const before = node.drawn?.attributes ?? {}, after = description.attributes;
  for (const name of Object.keys({ ...before, ...after })) {
    if (after[name] === undefined) node.removeAttribute(name);
    else if (after[name] !== before[name]) node.setAttribute(name, after[name]);
  }
  node.drawn = description;
  patch(node, description.children);
}

function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

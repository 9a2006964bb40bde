// Element creation and incremental DOM updates.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAG_NAMES = ["svg", "path"];

/**
 * Creates an element. String children become text nodes, so data is never parsed as markup. A falsy
 * child becomes an empty text node, so its siblings keep the indices that `patchChildren` matches on.
 * @param {string} tagName @param {Record<string, string>} attributes @param {ElementChild[]} children
 */
function createElement(tagName, attributes, ...children) {
  const element = SVG_TAG_NAMES.includes(tagName)
    ? document.createElementNS(SVG_NAMESPACE, tagName)
    : document.createElement(tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.map((child) => child || ""));
  return element;
}

/** @param {string} tagName @param {Notice} notice @param {ElementChild[]} extraChildren */
function renderNotice(tagName, { severity, title, detail, recommendedAction }, ...extraChildren) {
  return createElement(
    tagName,
    { class: severity },
    createElement("strong", {}, title),
    detail && `: ${detail}`,
    recommendedAction && createElement("p", { class: "recommended-action" }, `What to do: ${recommendedAction}.`),
    ...extraChildren,
  );
}

/** @param {Notice[]} notices */
function renderNoticeList(notices) {
  const items = notices.map((notice) => renderNotice("li", notice));
  return items.length > 0 && createElement("ul", { class: "notices" }, ...items);
}

/**
 * Updates the children of `parent` to match `newChildren`. Only nodes that differ are modified, so a
 * refresh preserves the selection, the focus and the `open` attribute of `<details>` elements.
 * @param {Element} parent @param {Node[]} newChildren
 */
function patchChildren(parent, newChildren) {
  /** @param {Node} node */
  const getId = (node) => (node instanceof Element ? node.id : "");
  const newIds = new Set(newChildren.map(getId));
  for (const oldChild of [...parent.children]) if (oldChild.id && !newIds.has(oldChild.id)) oldChild.remove();
  for (const [index, newChild] of newChildren.entries()) {
    const oldChild = parent.childNodes[index];
    if (!oldChild || getId(oldChild) !== getId(newChild)) {
      parent.insertBefore(newChild, oldChild ?? null);
    } else if (oldChild.nodeName !== newChild.nodeName) {
      oldChild.replaceWith(newChild);
    } else if (oldChild instanceof Element && newChild instanceof Element) {
      for (const name of oldChild.getAttributeNames()) {
        if (name !== "open" && !newChild.hasAttribute(name)) oldChild.removeAttribute(name);
      }
      for (const { name, value } of newChild.attributes) {
        if (oldChild.getAttribute(name) !== value) oldChild.setAttribute(name, value);
      }
      patchChildren(oldChild, [...newChild.childNodes]);
    } else if (oldChild.nodeValue !== newChild.nodeValue) {
      oldChild.nodeValue = newChild.nodeValue;
    }
  }
  while (parent.childNodes.length > newChildren.length) parent.lastChild?.remove();
}

/** Sets the content of the element with ID `elementId`. @param {string} elementId @param {ElementChild[]} children */
function updateElement(elementId, ...children) {
  const element = /** @type {Element} */ (document.getElementById(elementId));
  patchChildren(element, [...createElement("div", {}, ...children).childNodes]);
}

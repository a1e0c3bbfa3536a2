// DOM helpers. File names and labels are untrusted input, so they are inserted as text nodes and never as markup.

export const getById = (id) => document.getElementById(id);

export function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

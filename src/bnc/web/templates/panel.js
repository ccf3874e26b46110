"use strict";

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const getElement = (id) => document.getElementById(id);

const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// Keys act on an element only while its centre is in the viewport.
function isInView(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return top + bottom > 0 && (top + bottom) / 2 < innerHeight;
}

function showMessage(root, text, isError) {
  const message = root.querySelector(".message");
  message.textContent = text;
  message.classList.toggle("error", isError);
}

// The search ignores case, accents and punctuation.
const normalizeText = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replace(/[\s_.-]+/g, " ").trim().toLowerCase();

// The number of insertions, deletions, substitutions and transpositions that turn `a` into `b`.
function computeEditDistance(a, b) {
  const table = Array.from({ length: a.length + 1 }, (_, i) => Array.from({ length: b.length + 1 }, (_, j) => i + j));
  for (let i = 1; i <= a.length; i++) {
    for (let j = 1; j <= b.length; j++) {
      table[i][j] = Math.min(table[i - 1][j] + 1, table[i][j - 1] + 1, table[i - 1][j - 1] + (a[i - 1] !== b[j - 1]));
      if (i > 1 && j > 1 && a[i - 1] === b[j - 2] && a[i - 2] === b[j - 1]) table[i][j] = Math.min(table[i][j], table[i - 2][j - 2] + 1);
    }
  }
  return table[a.length][b.length];
}

// Returns the classes that contain every word of `query`: exact matches first, then prefix matches.
// If there are none, returns those within a typing error of it, unless it has digits.
function searchClasses(classes, query) {
  const normalizedQuery = normalizeText(query);
  const words = normalizedQuery.split(" ");
  function getRank(name) {
    if (name === query) return 0;
    if (normalizeText(name) === normalizedQuery) return 1;
    return normalizeText(name).startsWith(normalizedQuery) ? 2 : 3;
  }
  const matches = classes.filter((name) => words.every((word) => normalizeText(name).includes(word)));
  if (matches.length || /\d/.test(query)) return matches.sort((a, b) => getRank(a) - getRank(b));
  const getDistance = (name) => Math.min(...[normalizeText(name), ...normalizeText(name).split(" ")].map((text) => computeEditDistance(text, normalizedQuery)));
  const maxDistance = Math.min(2, Math.floor(normalizedQuery.length / 4));
  return classes.filter((name) => getDistance(name) <= maxDistance).sort((a, b) => getDistance(a) - getDistance(b));
}

// Shows one prediction with its image and the class options. `onChange` receives the row, the
// selected label or null to remove it, and the label that was on display.
class LabelPanel {
  prediction = null;
  shownLabel = null;

  constructor(container, store, onChange) {
    this.store = store;
    this.onChange = onChange;
    this.root = container.querySelector(".panel");
    this.preview = this.root.querySelector(".preview");
    this.search = this.root.querySelector("input");
    this.options = this.root.querySelector(".options");
    this.search.addEventListener("input", () => this.renderOptions());
  }

  getButton(action) {
    return this.root.querySelector(`[data-action="${action}"]`);
  }

  showMessage(text, isError = false) {
    showMessage(this.root, text, isError);
  }

  selectLabel(label) {
    const image = this.preview.querySelector("img");
    if (image && !image.complete && !image.src.startsWith("data:")) return; // It has not been seen yet.
    this.onChange({ row: this.prediction.row, label, replaces: this.shownLabel });
  }

  showCurrentLabels() {
    this.shownLabel = this.store.labels.get(this.prediction?.row) ?? null;
    this.renderOptions();
  }

  showPrediction(prediction) {
    // Move the focus out of the search box, so that the digit keys select options again.
    if (this.search.parentNode.contains(document.activeElement) && !document.activeElement.dataset.action) {
      this.root.focus({ preventScroll: true });
    }
    this.prediction = prediction;
    this.search.value = "";
    this.root.classList.toggle("empty", !prediction);
    this.root.querySelector("code").textContent = prediction?.path ?? "";
    const image = prediction && this.store.loadImage(prediction.row);
    const fallbackText = prediction ? `There is no picture of ${prediction.path}` : "Nothing is left to label here.";
    this.preview.replaceChildren(image ?? fallbackText);
    if (image) {
      image.alt = prediction.path;
      image.onerror = () => image.replaceWith(fallbackText);
    }
    this.showCurrentLabels();
  }

  renderOptions() {
    const query = this.search.value.trim();
    if (!this.prediction) this.options.replaceChildren();
    else this.options.replaceChildren(...(query ? this.createSearchOptions(query) : this.createTopClassOptions()));
    this.options.querySelector("button:not(.secondary)")?.classList.add("default");
    this.options.scrollTop = 0;
  }

  // Where classes are numbers, a digit means the class of that name, and never a position.
  hasNumericClasses() {
    return this.store.classes.some((name) => /^\d+$/.test(name));
  }

  // Where another class starts with the same digit, the digit starts a search instead.
  isDigitKey(key) {
    return /^\d$/.test(key) && this.store.classes.filter((name) => name.startsWith(key)).join() === key;
  }

  createTopClassOptions() {
    const label = this.shownLabel;
    const topClasses = this.prediction.topClasses.filter(([name]) => this.store.classes.includes(name));
    const isNumeric = this.hasNumericClasses();
    const getKey = (name, index) => (!isNumeric ? `${index + 1}` : this.isDigitKey(name) ? name : "");
    const options = topClasses.map(([name, probability], index) => this.createOption(name, getKey(name, index), probability));
    if (label === null) return options;
    if (!topClasses.some(([name]) => name === label)) options.push(this.createOption(label));
    return [...options, this.createSecondaryOption("Remove my answer", null)];
  }

  createSearchOptions(query) {
    const names = searchClasses([...new Set([...this.store.classes, ...this.store.labels.values()])], query);
    const options = names.slice(0, 50).map((name, index) => this.createOption(name, index ? "" : "↵"));
    // A spreadsheet never evaluates a name that starts with a letter or a digit as a formula.
    const isNewClass = /^[\p{L}\p{N}]/u.test(query) && !names.some((name) => normalizeText(name) === normalizeText(query));
    return isNewClass ? [...options, this.createSecondaryOption(`Add the new class “${query}”`, query)] : options;
  }

  createOption(name, key = "", probability = "") {
    const button = createElement("button", { type: "button", onclick: () => this.selectLabel(name) });
    if (key) button.append(createElement("kbd", { ariaHidden: "true" }, key));
    button.append(createElement("span", {}, name), createElement("small", {}, probability));
    button.dataset.key = key;
    if (name === this.shownLabel) button.ariaPressed = "true";
    return button;
  }

  createSecondaryOption(text, label) {
    return createElement("button", { type: "button", className: "secondary", onclick: () => this.selectLabel(label) }, text);
  }

  // The left and right arrow keys click the buttons of `leftAction` and `rightAction`.
  handleKey(event, leftAction, rightAction) {
    const { key } = event;
    const isTyping = event.target === this.search && this.search.value !== "";
    const clickButton = (button) => {
      event.preventDefault();
      if (!event.repeat) button?.click(); // Auto-repeat would label images before they are seen.
    };
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if ((key === "ArrowDown" || key === "ArrowUp") && this.search.value) {
      event.preventDefault();
      const focusable = [this.search, ...this.options.children];
      focusable[focusable.indexOf(event.target) + (key === "ArrowDown" ? 1 : -1)]?.focus();
    } else if (key === "Escape" && (this.search.value || event.target === this.search)) {
      event.preventDefault();
      this.showPrediction(this.prediction);
    } else if (key === "Enter" && isTyping) {
      clickButton(this.options.querySelector(".default"));
    } else if ((key === "ArrowLeft" || key === "ArrowRight") && !this.search.value) {
      clickButton(this.getButton(key === "ArrowLeft" ? leftAction : rightAction));
    } else if (event.target === this.search) {
      return;
    } else if (this.hasNumericClasses() && this.isDigitKey(key) && !this.search.value) {
      clickButton(this.prediction && this.createOption(key));
    } else if (!this.hasNumericClasses() && /^[1-9]$/.test(key) && !this.search.value) {
      clickButton(this.options.querySelector(`[data-key="${key}"]`));
    } else if (/^[\p{L}\p{N}/]$/u.test(key)) {
      if (key === "/") event.preventDefault();
      this.search.focus();
    }
  }
}

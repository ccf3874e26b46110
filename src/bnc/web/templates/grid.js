// Shows images of one predicted class. The person marks the wrong ones, and confirms the rest.
class LabelGrid {
  static MIN_VIEWING_MS = 400;
  grid = null; // { name, images: [[row, path]] }
  nextGrid = null; // A promise of the following one, whose images are loading.

  constructor(store, controller, fetchGrid) {
    Object.assign(this, { store, controller, fetchGrid, root: getElement("grid") });
    this.cells = this.root.querySelector(".cells");
    this.select = this.root.querySelector("select");
    this.observer = new IntersectionObserver((entries) => entries.forEach((entry) => this.trackCell(entry)), { threshold: 0.6, rootMargin: "-52px 0px 0px" });
    this.select.onchange = () => this.loadGrid();
    getElement("confirm").onclick = () => this.confirmImages();
    this.root.querySelector('[data-action="undo"]').onclick = () => controller.undoEdit(this);
    addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.repeat || event.target.matches("button, select, a, input, summary")) return;
      if (!getElement("viewer").open && isInView(this.cells)) getElement("confirm").click();
    });
  }

  showMessage(text, isError = false) {
    showMessage(this.root, text, isError);
  }

  async requestGrid(shownImages) {
    const query = new URLSearchParams(shownImages.map(([row]) => ["shown", row]));
    query.set("size", innerWidth > 700 ? 24 : 12);
    if (this.select.value) query.set("name", this.select.value);
    const grid = await this.fetchGrid(query);
    grid.preloaded = grid.images.map(([row]) => createElement("img", { src: `thumbnails/${row}` }));
    return grid;
  }

  loadGrid() {
    return this.controller.runExclusively(this, async () => {
      this.showGrid({ name: null, images: [] }, [], false); // A failed request must not be repeated for ever.
      this.showGrid(await this.requestGrid([]));
    });
  }

  showGrid({ name, images }, wrongRows = [], prefetches = true) {
    this.grid = { name, images: images.filter(([row]) => !this.store.labels.has(row)) };
    this.observer.disconnect();
    this.cells.replaceChildren(...this.grid.images.map(([row, path]) => this.createCell(row, path, wrongRows.includes(row))));
    this.root.querySelector("h2").textContent = this.grid.images.length ? `Which of these are not ${name}?` : "Nothing is left to label here.";
    const selected = this.select.value;
    this.select.replaceChildren(new Option("Each class in turn", ""), ...this.store.classes.map((x) => new Option(x, x, false, x === selected)));
    this.nextGrid = prefetches ? this.requestGrid(images).catch(() => null) : null;
    this.renderButton();
  }

  // Drops the images that were labelled elsewhere, and keeps the marks of the others.
  showCurrentLabels() {
    if (this.grid) this.showGrid(this.grid, this.listRows('[aria-pressed="true"]'));
  }

  createCell(row, path, isWrong) {
    const image = createElement("img", { src: `thumbnails/${row}`, alt: "", onload: () => this.observer.observe(cell) });
    const cell = createElement("button", { type: "button", className: "cell", title: path, ariaLabel: `${path} is wrong`, ariaPressed: `${isWrong}` }, image);
    cell.dataset.row = row;
    cell.onmousedown = (event) => {
      event.preventDefault();
      this.root.focus({ preventScroll: true }); // After a click, Enter confirms.
    };
    cell.onclick = () => {
      cell.ariaPressed = `${cell.ariaPressed !== "true"}`;
      this.renderButton();
    };
    return cell;
  }

  // An image counts as seen once it has loaded, and has stayed in the viewport for a moment.
  trackCell({ target, intersectionRatio }) {
    clearTimeout(target.timer);
    if (intersectionRatio < 0.6) return;
    target.timer = setTimeout(() => {
      target.classList.add("seen");
      this.renderButton();
    }, LabelGrid.MIN_VIEWING_MS);
  }

  listRows(selector) {
    return [...this.cells.querySelectorAll(selector)].map((cell) => Number(cell.dataset.row));
  }

  renderButton() {
    const count = this.listRows('.seen[aria-pressed="false"]').length;
    getElement("confirm").querySelector("span").textContent = count ? `Confirm ${count} as ${this.grid.name}` : "Continue";
    getElement("confirm").disabled = !this.listRows(".seen").length;
  }

  confirmImages() {
    return this.controller.runExclusively(this, async () => {
      const { grid } = this;
      const changes = this.listRows('.seen[aria-pressed="false"]').map((row) => ({ row, label: grid.name, replaces: null }));
      const rejected = this.listRows('[aria-pressed="true"]').map((row) => [row, true]);
      await this.controller.saveEdit({ changes, rejected, grid });
      const next = await this.nextGrid;
      this.showGrid(next?.images.length ? next : await this.requestGrid([]));
      this.showMessage(`Saved ${changes.length} as ${grid.name}.`);
      this.controller.labeller.showMessage(`You marked this one as not ${grid.name}. What is it?`);
      this.root.focus({ preventScroll: true });
      if (this.root.getBoundingClientRect().top < 0) this.root.scrollIntoView();
    });
  }
}

// The easel shows one image on a canvas, on which a mouse, a pen or a finger draws outlines and biopsy sites.
// Points are shares of the picture's width and height, as the API takes them.

const MODEL_COLOUR = "#00e6a0";
const OWN_COLOUR = "#ffeb3c";
const SITE_COLOUR = "#ffb840";
const SITE_RADIUS = 0.04; // This is a share of the picture's height.
const MIN_STEP = 0.004;
const MAX_SITES = 12;
const CANVAS_HEIGHT = 1080;

const distance = ([x, y], [otherX, otherY]) => Math.hypot(x - otherX, y - otherY);

export class Easel {
  tool = null;
  #picture = null;
  #marks = { outline: [], sites: [] };
  #isOwn = false;
  #gesture = null;

  // `onChange` gets the new `outline` or `sites` when a gesture ends.
  constructor(canvas, onChange) {
    this.canvas = canvas;
    this.onChange = onChange;
    canvas.addEventListener("pointerdown", (event) => this.#begin(event));
    canvas.addEventListener("pointermove", (event) => this.#move(event));
    canvas.addEventListener("pointerup", (event) => this.#end(event));
    canvas.addEventListener("pointercancel", () => this.#cancel());
  }

  // The canvas is blank while a picture loads, so that no marks ever lie on another image.
  async load(source) {
    const picture = Object.assign(new Image(), { src: source });
    this.#picture = picture;
    this.#cancel();
    await picture.decode();
    if (this.#picture !== picture) return;
    this.canvas.height = CANVAS_HEIGHT;
    this.canvas.width = Math.round((CANVAS_HEIGHT * picture.naturalWidth) / picture.naturalHeight);
    this.#paint();
  }

  show(marks, isOwnOutline) {
    this.#marks = marks;
    this.#isOwn = isOwnOutline;
    this.#paint();
  }

  get #isReady() {
    return Boolean(this.#picture?.complete && this.#picture.naturalWidth);
  }

  #pointOf(event) {
    const box = this.canvas.getBoundingClientRect();
    const share = (offset, size) => Number(Math.min(Math.max(offset / size, 0), 1).toFixed(4));
    return [share(event.clientX - box.left, box.width), share(event.clientY - box.top, box.height)];
  }

  #begin(event) {
    if (!this.tool || !this.#isReady || this.#gesture || event.button !== 0) return;
    this.canvas.setPointerCapture(event.pointerId);
    this.#gesture = { pointer: event.pointerId, points: [this.#pointOf(event)] };
  }

  #move(event) {
    if (this.#gesture?.pointer !== event.pointerId) return;
    const point = this.#pointOf(event);
    if (distance(point, this.#gesture.points.at(-1)) < MIN_STEP) return;
    this.#gesture.points.push(point);
    this.#paint();
  }

  #end(event) {
    if (this.#gesture?.pointer !== event.pointerId) return;
    const { points } = this.#gesture;
    this.#cancel();
    if (this.tool === "site") this.onChange({ sites: this.#sitesAfter(points) });
    else if (points.length > 2) {
      this.onChange({ outline: [...this.#marks.outline, { points, erases: this.tool === "erase" }] });
    }
  }

  #cancel() {
    this.#gesture = null;
    this.#paint();
  }

  // A gesture that starts on a site moves it or, if it is only a tap, removes it. Any other adds a site.
  #sitesAfter(points) {
    const { sites } = this.#marks;
    const touched = sites.find((site) => distance(site, points[0]) < SITE_RADIUS);
    if (!touched) return [...sites, points.at(-1)].slice(0, MAX_SITES);
    if (distance(points[0], points.at(-1)) < 3 * MIN_STEP) return sites.filter((site) => site !== touched);
    return sites.map((site) => (site === touched ? points.at(-1) : site));
  }

  #path(points) {
    const path = new Path2D();
    for (const [x, y] of points) path.lineTo(x * this.canvas.width, y * this.canvas.height);
    return path;
  }

  #paint() {
    const context = this.canvas.getContext("2d");
    const { width, height } = this.canvas;
    context.clearRect(0, 0, width, height);
    if (!this.#isReady) return;
    context.drawImage(this.#picture, 0, 0, width, height);
    context.save();
    // A dark rim keeps the marks visible on an area of their own colour, such as an iodine-negative one.
    Object.assign(context, { shadowColor: "#000", shadowBlur: 6 });
    if (this.#marks.outline.length) context.drawImage(this.#edge(), 0, 0);
    context.restore();
    Object.assign(context, { font: "bold 56px sans-serif", textAlign: "center", fillStyle: SITE_COLOUR });
    this.#marks.sites.forEach(([x, y], index) => {
      context.beginPath();
      context.arc(x * width, y * height, SITE_RADIUS * height, 0, 2 * Math.PI);
      const label = [index + 1, x * width, (y - SITE_RADIUS) * height - 14];
      Object.assign(context, { lineWidth: 14, lineJoin: "round", strokeStyle: "#000" });
      context.stroke();
      context.strokeText(...label);
      Object.assign(context, { lineWidth: 6, strokeStyle: SITE_COLOUR });
      context.stroke();
      context.fillText(...label);
    });
    Object.assign(context, { lineWidth: 5, strokeStyle: "#fff" });
    if (this.#gesture) context.stroke(this.#path(this.#gesture.points));
  }

  // This returns the edge of the area that the strokes leave. It has no fill, since the colour inside matters.
  #edge() {
    const [area, edge] = [0, 1].map(() => new OffscreenCanvas(this.canvas.width, this.canvas.height));
    const areaContext = area.getContext("2d");
    areaContext.fillStyle = this.#isOwn ? OWN_COLOUR : MODEL_COLOUR;
    for (const { points, erases } of this.#marks.outline) {
      areaContext.globalCompositeOperation = erases ? "destination-out" : "source-over";
      areaContext.fill(this.#path(points), "evenodd");
    }
    const edgeContext = edge.getContext("2d");
    for (const [x, y] of [[4, 0], [-4, 0], [0, 4], [0, -4]]) edgeContext.drawImage(area, x, y);
    edgeContext.globalCompositeOperation = "destination-out";
    edgeContext.drawImage(area, 0, 0);
    return edge;
  }
}

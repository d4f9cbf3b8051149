// Writes zod.json: what Zod makes of everyday types. With Zod 4 installed: node make_zod.js
const { z } = require("zod");

const Tree = z.object({
  name: z.string().min(1),
  get children() {
    return z.array(Tree).max(2);
  },
});
const types = {
  strings: z.object({ a: z.string().min(1), b: z.string().max(255), c: z.string().length(3) }),
  affixes: z.object({ a: z.string().startsWith("x").endsWith(".").max(9), b: z.string().includes("@") }),
  regex: z.object({ slug: z.string().regex(/^[a-z0-9-]+$/).min(3).max(8), low: z.string().lowercase() }),
  email: z.object({ to: z.email(), cc: z.array(z.email().max(40)).max(2) }),
  ids: z.object({ a: z.uuid(), b: z.uuidv4(), c: z.nanoid(), d: z.ulid(), e: z.cuid2(), f: z.guid() }),
  network: z.object({ url: z.url(), v4: z.ipv4(), v6: z.ipv6(), net: z.cidrv4(), phone: z.e164() }),
  host: z.object({ host: z.hostname() }),
  times: z.object({ d: z.iso.date(), t: z.iso.time(), at: z.iso.datetime({ offset: true }) }),
  duration: z.object({ span: z.iso.duration() }),
  encodings: z.object({ data: z.base64().max(12), emoji: z.emoji() }),
  numbers: z.object({
    count: z.int().nonnegative(),
    port: z.int().min(1).max(65535),
    small: z.int32(),
    share: z.number().gt(0).lt(1),
    price: z.number().positive().multipleOf(0.01),
    single: z.float32(),
    double: z.float64(),
  }),
  optional: z.object({ a: z.string().optional(), b: z.int().nullable(), c: z.boolean().default(true) }),
  listed: z.object({ a: z.enum(["on", "off"]), b: z.literal([1, "x", null]), c: z.literal(true) }),
  tuples: z.object({ pair: z.tuple([z.string(), z.int()]), more: z.tuple([z.boolean()], z.null()) }),
  records: z.object({
    scores: z.record(z.string(), z.int()),
    flags: z.record(z.enum(["r", "w"]), z.boolean()),
    some: z.partialRecord(z.enum(["r", "w"]), z.null()),
  }),
  unions: z.object({
    plain: z.union([z.string(), z.int(), z.array(z.string()).nonempty()]),
    tagged: z.discriminatedUnion("op", [
      z.object({ op: z.literal("add"), n: z.int() }),
      z.object({ op: z.literal("say"), text: z.string() }),
    ]),
  }),
  intersection: z.intersection(z.looseObject({ id: z.int() }), z.looseObject({ name: z.string() })),
  open: z.object({ meta: z.unknown(), json: z.json() }).catchall(z.boolean()),
  tree: Tree,
};

const lines = [];
for (const [name, type] of Object.entries(types)) {
  const targets = ["tuples", "tree", "numbers"].includes(name) ? ["draft-4", "draft-7"] : [];
  for (const target of [...targets, "draft-2020-12"]) {
    const schema = JSON.stringify(z.toJSONSchema(type, { target }));
    lines.push(`${JSON.stringify(`${name} ${target}`)}: ${schema}`);
  }
}
require("fs").writeFileSync(`${__dirname}/zod.json`, `{\n${lines.join(",\n")}\n}\n`);

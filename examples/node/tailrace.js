// Tailrace's wire protocol, on a Redis client and a msgpack codec. docs/protocol.md describes it.
import { randomUUID } from "node:crypto";
import { decode, encode, ExtData } from "@msgpack/msgpack";
import { RESP_TYPES } from "redis";

const RAW_BYTES_EXT_TYPE = 3;
const AUX_THRESHOLD_BYTES = 256;
const TENSOR_FIELDS = ["prompt_token_ids", "token_matrix", "pooled", "hidden_states", "token_offsets"];
const WAIT_MS = 60_000;

export class Tensor {
  constructor(dtype, shape, bytes) {
    Object.assign(this, { dtype, shape, bytes });
  }

  static fromInt32(values) {
    const bytes = Buffer.alloc(4 * values.length);
    values.forEach((value, index) => bytes.writeInt32LE(value, 4 * index));
    return new Tensor("int32", [values.length], bytes);
  }

  /** All values, in C order. */
  toInt32() {
    if (!["int32", "<i4"].includes(this.dtype)) throw new Error(`the tensor is ${this.dtype}, not int32`);
    return Int32Array.from({ length: this.bytes.length / 4 }, (_, index) => this.bytes.readInt32LE(4 * index));
  }
}

/** The fields of a stream entry: `body`, and an `auxN` for each large tensor. */
export function encodeEntry(message) {
  const body = { ...message };
  const aux = {};
  for (const [name, value] of Object.entries(message)) {
    if (!(value instanceof Tensor)) continue;
    let data = new ExtData(RAW_BYTES_EXT_TYPE, value.bytes);
    if (value.bytes.length >= AUX_THRESHOLD_BYTES) {
      data = Object.keys(aux).length + 1;
      aux[`aux${data}`] = value.bytes;
    }
    body[name] = [value.dtype, value.shape, data];
  }
  return { body: Buffer.from(encode(body)), ...aux };
}

export function decodeEntry(fields) {
  const message = decode(fields.body);
  for (const name of TENSOR_FIELDS) {
    if (typeof message[name]?.[0] !== "string") continue;
    const [dtype, shape, data] = message[name];
    message[name] = new Tensor(dtype, shape, typeof data === "number" ? fields[`aux${data}`] : Buffer.from(data.data));
  }
  return message;
}

/** Adds a request and yields its result entries. It blocks the connection, so give each caller its own. */
export async function* stream(redis, request, { namespace = "tailrace", queue = "default" } = {}) {
  const prefix = `${namespace}:{${queue}}:`;
  const id = randomUUID();
  const binary = redis.withTypeMapping({ [RESP_TYPES.BLOB_STRING]: Buffer });
  await binary.xAdd(`${prefix}requests`, "*", { id, ...encodeEntry(request) });
  for (let cursor = "0"; ; ) {
    const reply = await binary.xRead({ key: `${prefix}results:${id}`, id: cursor }, { BLOCK: WAIT_MS });
    if (!reply) throw new Error(`no output for a minute; is a worker running? The request's id is ${id}`);
    for (const entry of reply[0].messages) {
      cursor = entry.id;
      const result = decodeEntry(entry.message);
      if (result.error) throw new Error(`${result.error.code}: ${result.error.message}`);
      yield result;
      if (result.finished) return;
    }
  }
}

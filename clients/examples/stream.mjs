import { createInterface } from "node:readline";
import { Readable } from "node:stream";

const { KVMELD_URL = "http://127.0.0.1:8000", KVMELD_API_KEY = "" } = process.env;
const response = await fetch(`${KVMELD_URL}/v1/collaborate`, {
  method: "POST",
  headers: { "Content-Type": "application/json", Authorization: `Bearer ${KVMELD_API_KEY}` },
  body: JSON.stringify({
    model: "smollm2",
    messages: [{ role: "user", content: "Where is the parcel?" }],
    sharer_messages: [{ role: "user", content: "The parcel is in locker nine. Where is the parcel?" }],
    max_tokens: 16,
    temperature: 0,
    stream: true,
  }),
});
if (!response.ok) throw new Error((await response.json()).error.message);

for await (const line of createInterface({ input: Readable.fromWeb(response.body) })) {
  if (!line.startsWith("data: {")) continue;
  const chunk = JSON.parse(line.slice("data: ".length));
  if (chunk.error) throw new Error(chunk.error.message);
  process.stdout.write(chunk.choices[0].delta.content ?? "");
}
console.log();

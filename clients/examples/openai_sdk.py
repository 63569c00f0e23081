import os

from openai import OpenAI

url = os.environ.get("KVMELD_URL", "http://127.0.0.1:8000")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("KVMELD_API_KEY", "unused"))
told = [{"role": "user", "content": "The parcel is in locker nine. Where is the parcel?"}]
answer = client.chat.completions.create(
    model="smollm2",
    messages=[{"role": "user", "content": "Where is the parcel?"}],
    max_tokens=16,
    temperature=0,
    extra_body={"sharer_messages": told},
)
print(answer.choices[0].message.content)

#!/bin/sh
curl --silent --show-error --fail-with-body "${KVMELD_URL:-http://127.0.0.1:8000}/v1/collaborate" \
  -H "Authorization: Bearer $KVMELD_API_KEY" -H 'Content-Type: application/json' -d '{
    "model": "smollm2",
    "messages": [{"role": "user", "content": "Where is the parcel?"}],
    "sharer_messages": [{"role": "user", "content": "The parcel is in locker nine. Where is the parcel?"}],
    "max_tokens": 16,
    "temperature": 0
  }'

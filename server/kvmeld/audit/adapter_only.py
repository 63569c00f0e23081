"""Adapter-only for a bridge: the mean of what five other rows' messages would add.

Each is read with the queries of a pass that got no message (Draft-KV, Appendix B.3). An engine
has no such step, so this uses training's forward pass, with both passes in one batch.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvmeld.audit.backend import Answer
from kvmeld.request import ChatRequest
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.messages import Message
from kvmeld_adapters.models import LanguageModel
from kvmeld_kernels import dense
from kvmeld_kernels.hook import Decoder
from kvmeld_kernels.linear import freeze_linears
from kvmeld_kernels.rope import Rope, unrotate
from kvmeld_kernels.side import SideMemory


class _Row:
    def __init__(
        self, prompt: list[int], most: int, letters: list[int], sides: list[SideMemory]
    ) -> None:
        self.prompt, self.most, self.letters, self.sides = prompt, most, letters, sides
        self.tokens: list[int] = []
        self.scores: list[float] = []
        self.kv: list[Tensor | None] = [None, None]  # without the message, and with it

    def item(self, helped: bool) -> dense.Item:
        return dense.Item(self.prompt + self.tokens, int(helped), resume=self.kv[helped])


class AdapterOnly:
    def __init__(
        self, bridge: Bridge, receiver: LanguageModel, decoder: Decoder, batch_tokens: int = 2048
    ) -> None:
        self._bridge, self._receiver, self._decoder = bridge, receiver, decoder
        self._batch_tokens = batch_tokens
        freeze_linears(decoder.model)

    @torch.inference_mode()
    def __call__(
        self,
        asked: Sequence[tuple[ChatRequest, list[int]]],
        messages: Sequence[Message],
        donors: Sequence[Sequence[int]],
    ) -> list[Answer]:
        bridge, tokenizer, rows = self._bridge, self._receiver.tokenizer, []
        mapped = [self._project(message) for message in messages]
        for (request, letters), chosen in zip(asked, donors, strict=True):
            prompt = tokenizer.render(request.conversation, request.prefix).ids
            prefix = len(tokenizer.encode(request.prefix).ids)
            sides = [bridge.side_memory(mapped[i], messages[i].ids, prompt, prefix) for i in chosen]
            rows.append(_Row(prompt, request.max_tokens or 1, letters, sides))
        for batch in self._batches(rows):
            while batch:
                self._step(batch)
                ends = self._receiver.end_ids
                batch = [r for r in batch if len(r.tokens) < r.most and r.tokens[-1] not in ends]
        return [
            Answer(tokenizer.decode(r.tokens), r.scores, (), len(r.prompt), len(r.tokens))
            for r in rows
        ]

    def _project(self, message: Message) -> Tensor:
        """An empty draft becomes one entry of zeros, which adds nothing."""
        kv = message.kv.to(self._decoder.device)
        if kv.shape[2]:
            return self._bridge(kv)
        return kv.new_zeros(len(self._bridge.receiver_layers), 2, 1, *self._decoder.shape[1:])

    def _batches(self, rows: list[_Row]) -> Iterator[list[_Row]]:
        batch: list[_Row] = []
        for row in sorted(rows, key=lambda row: len(row.prompt)):
            if batch and len(row.prompt) * (len(batch) + 1) > self._batch_tokens:
                yield batch
                for done in batch:
                    done.kv = []
                batch = []
            batch.append(row)
        yield batch

    def _step(self, rows: list[_Row]) -> None:
        plain, fresh = [row.item(False) for row in rows], []
        readers = [
            dense.Batch(
                self._decoder, [i._replace(side=s) for i, s in zip(plain, sides, strict=True)]
            )
            for sides in zip(*(row.sides for row in rows), strict=True)
        ]

        def add_mean(layer: int, q: Tensor, k: Tensor, v: Tensor, rope: Rope) -> Tensor | None:
            fresh.append(torch.stack([k, v]))
            if layer not in self._bridge.receiver_layers:
                return None
            half = len(q) // 2
            queries = unrotate(q, rope)[:half]
            reads = [reader.read_side(layer, queries) for reader in readers]
            mean = torch.stack(reads).float().mean(0).to(q.dtype)
            return torch.cat([torch.zeros_like(mean), mean])

        items = plain + [row.item(True) for row in rows]
        logits = dense.forward(self._decoder, items, observe=add_mean).logits
        kvs = torch.stack(fresh).split(readers[0].lengths * 2, dim=2)
        for index, (row, logprobs) in enumerate(
            zip(rows, logits.float().log_softmax(-1), strict=True)
        ):
            row.scores = row.scores or logprobs[row.letters].tolist()
            row.tokens.append(int(logprobs.argmax()))
            row.kv = [
                new if old is None else torch.cat([old, new], dim=2)
                for old, new in zip(row.kv, kvs[index :: len(rows)], strict=True)
            ]

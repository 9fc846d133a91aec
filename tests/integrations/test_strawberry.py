"""A GraphQL operation is charged for its size from a Strawberry extension."""

import strawberry
from graphql import GraphQLError
from starlette.testclient import TestClient
from strawberry.asgi import GraphQL
from strawberry.extensions import SchemaExtension

from asgi_ratelimit import RateLimitExceeded, RateLimitMiddleware, acharge


class ChargeFields(SchemaExtension):
    async def on_execute(self):
        [operation] = self.execution_context.graphql_document.definitions
        try:
            await acharge("fields", len(operation.selection_set.selections))
        except RateLimitExceeded as error:
            details = {"retryAfter": error.decision.retry_after}
            raise GraphQLError(str(error), extensions=details) from None
        yield


@strawberry.type
class Query:
    @strawberry.field
    def greeting(self) -> str:
        return "Hello"


def test_an_extension_charges_each_field(make):
    limiter = make({"plans": {"p": "600/minute"}, "limits": {"fields": "100/minute"}})
    schema = strawberry.Schema(Query, extensions=[ChargeFields])
    client = TestClient(RateLimitMiddleware(GraphQL(schema), limiter))

    def ask(count):
        fields = " ".join(f"f{number}: greeting" for number in range(count))
        return client.post("/", json={"query": f"{{ {fields} }}"})

    cheap = ask(30)
    assert len(cheap.json()["data"]) == 30
    assert [cheap.headers[f"x-ratelimit-{x}"] for x in ("limit", "remaining")] == ["100", "70"]
    dear = ask(71).json()
    assert (dear["data"], dear["errors"][0]["extensions"]) == (None, {"retryAfter": 60})

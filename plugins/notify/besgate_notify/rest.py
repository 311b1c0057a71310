"""`/api/v1/subscriptions`."""

from besgate.hookspecs import RestCall, RestOperation
from besgate.model import Permission
from besgate_notify.records import SubscriptionSpec
from besgate_notify.subscriptions import SubscriptionOperations
from besgate_notify.values import Subscription, SubscriptionList, SubscriptionRequest


def operations(subscriptions: SubscriptionOperations) -> list[RestOperation]:
    async def create_subscription(call: RestCall) -> Subscription:
        """Subscribe a webhook to one job or to all of yours. A repeat renews the subscription."""
        request: SubscriptionRequest = call.body
        spec = SubscriptionSpec(
            owner=call.caller.name,
            url=request.url,
            job=None if request.job is None else call.job(request.job).id,
            members=request.members,
            ends_only=request.ends_only,
        )
        subscriptions.check(spec)
        expires_at = subscriptions.expiry(request.lifetime, "lifetime")
        record, is_its_maker = await subscriptions.add(call.caller, spec, expires_at, request.key)
        return record.describe(with_secret=is_its_maker)

    async def list_subscriptions(call: RestCall) -> SubscriptionList:
        """List your subscriptions. An administrator gets everyone's."""
        return SubscriptionList(tuple(r.describe() for r in subscriptions.visible_to(call.caller)))

    async def remove_subscription(call: RestCall) -> Subscription:
        """End a subscription."""
        await subscriptions.remove(record := subscriptions.get(call.caller, call.id or ""))
        return record.describe()

    return [
        RestOperation("subscriptions", list_subscriptions),
        RestOperation(
            "subscriptions",
            create_subscription,
            Permission.SUBMIT,
            method="POST",
            body=SubscriptionRequest,
        ),
        RestOperation(
            "subscriptions/{id}", remove_subscription, Permission.CONTROL, method="DELETE"
        ),
    ]

"""A clock that is wrong for a while ends no subscription."""

from besgate_notify import Subscriptions
from support import eventually, sh
from support.fixtures import LOCAL
from support.jumping import DAY, JumpingClock


def test_a_jump_neither_removes_a_subscription_nor_gives_it_up(start_service, receiver, tmp_path):
    clock, path = JumpingClock(tmp_path), "/in/jump"
    settings = {"allow": [f"{receiver.url}/in"], "first_pause": 0.1, "max_pause": 0.2}
    service = start_service(
        {"plugins.notify": settings, "backends.local": LOCAL}, clock.environment
    )
    hooks, posts = Subscriptions(service.client), receiver.posts[path]
    receiver.answers[path] = lambda handler: handler.answer(500)
    hooks.add(receiver.url + path)
    service.run(sh("true"))
    eventually(lambda: hooks.list()[0].failures)

    clock.set(91 * DAY)
    before = len(posts)
    eventually(lambda: len(posts) > before + 10)
    clock.set(0)
    del receiver.answers[path]
    eventually(lambda: any(event["outcome"] for event in receiver.events(path)))
    assert [each.given_up for each in hooks.list()] == [False]

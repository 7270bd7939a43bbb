from django.http import HttpResponse
from django.urls import path

from shop.models import Order
from shop.tasks import record


def order(_, number):
    """A third of them fail, after they have enqueued."""
    Order.objects.create(number=number)
    result = record.enqueue(number)
    if number % 3 == 0:
        raise ValueError("out of stock")
    return HttpResponse(result.id)


urlpatterns = [path("<int:number>", order)]

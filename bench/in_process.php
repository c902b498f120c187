<?php
// Prints the nanoseconds that Symfony takes to dispatch an unrouted message through a framework's default middleware.

use Symfony\Component\Messenger\{Handler\HandlersLocator, MessageBus, Middleware, Transport\Sender\SendersLocator};

require 'Symfony/Component/Messenger/autoload.php';
require 'Psr/Container/autoload.php';

class Work {}

$noSenders = new class implements Psr\Container\ContainerInterface {
    public function get(string $id) {}
    public function has(string $id): bool { return false; }
};
$bus = new MessageBus([
    new Middleware\AddBusNameStampMiddleware('default'),
    new Middleware\RejectRedeliveredMessageMiddleware(),
    new Middleware\DispatchAfterCurrentBusMiddleware(),
    new Middleware\FailedMessageProcessingMiddleware(),
    new Middleware\SendMessageMiddleware(new SendersLocator([], $noSenders)),
    new Middleware\HandleMessageMiddleware(new HandlersLocator([Work::class => [fn (Work $work) => null]])),
]);

[$start, $count] = [hrtime(true), 200_000];
for ($done = 0; $done < $count; ++$done) {
    $bus->dispatch(new Work());
}
echo (hrtime(true) - $start) / $count;

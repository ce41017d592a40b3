# Fills a table, empties it, and then does light work for as many seconds as its argument says.
my %rows;
$rows{$_} = 'x' x 600 for 1 .. 150_000;
undef %rows;
for (1 .. 50 * ($ARGV[0] // 1)) {
    my @fields = map { 'y' x $_ } 1 .. 400;
    select undef, undef, undef, 0.02;
}
